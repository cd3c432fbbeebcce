"""Weights for multi-token prediction, which runtimes use to draft tokens ahead.

They go into a file of their own, which the index does not list. So stock loaders never see them:
among the shards they would make some loaders fail, and others shift every norm a second time.
"""

import re

import mlx.core as mx

from distq.sources import reading
from distq.sources.folder import ModelFolder

DRAFT_FILE = "mtp.safetensors"
_NAMED = re.compile(r"(^|[._])(mtp|nextn)([._]|$)")
_IN_A_BLOCK = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")


def is_draft(name: str, depth: int) -> bool:
    """Of a tensor that the model does not use. Some releases store them as further blocks."""
    block = _IN_A_BLOCK.match(name)
    return bool(_NAMED.search(name) or (block and int(block[1]) >= depth))


def opened(folder: ModelFolder, names: list[str]) -> dict[str, mx.array]:
    """Lazy, under the source's names. Small floats are expanded: the config will not name them."""
    arrays = reading.released(folder).expanded()
    return {name: arrays[name] for name in names if name in arrays}
