"""A draft head: weights for multi-token prediction, which runtimes use to draft tokens ahead."""

import importlib.util
import re

from distq.errors import DistqError, first_line
from distq.methods.weights import Weights
from distq.sources import reading
from distq.sources.config import Config
from distq.sources.folder import ModelFolder

_NAMED = re.compile(r"(^|[._])(mtp|nextn)([._]|$)")
_IN_A_BLOCK = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")


def is_draft(name: str, depth: int) -> bool:
    """Of a tensor that the model does not use. Some releases store them as further blocks."""
    block = _IN_A_BLOCK.match(name)
    return bool(_NAMED.search(name) or (block and int(block[1]) >= depth))


def opened(folder: ModelFolder, names: list[str]) -> Weights:
    """Lazy, under the source's names. Small floats are expanded: the config will not name them."""
    arrays = reading.released(folder).expanded()
    return {name: arrays[name] for name in names if name in arrays}


def as_a_drafter(folder: ModelFolder, config: Config) -> tuple[Config, Weights] | None:
    """The config and lazy weights that mlx-vlm loads as a draft model, if it has one of this type.

    config: the source's, without its quantization.
    """
    if importlib.util.find_spec("mlx_vlm") is None:
        return None
    from mlx_vlm.speculative.drafters.mtp_split import get_mtp_splitter

    if (splitter := get_mtp_splitter(source_config=config)) is None:
        return None
    arrays, text_config = reading.released(folder).expanded(), splitter.read_text_config(config)
    if not (names := [name for name in arrays if splitter.select_keys(name, text_config)]):
        return None
    # Its own reading would go by a stale index, and hold every tensor in memory at once.
    splitter.iter_selected = lambda *_: [(folder.weight_files()[0], names)]
    splitter.load_shard = lambda *_: {name: arrays[name] for name in names}
    try:
        drafter: tuple[Config, Weights] = splitter.prepare(folder.path, source_config=config)
    except Exception as error:  # each family fails in its own way
        raise DistqError(f"mlx-vlm cannot convert it ({first_line(error)})") from error
    return drafter
