"""Several sizes from one command: where each one goes, and what the finest can do without."""

import re
from dataclasses import replace
from pathlib import Path

from distq.errors import UsageError
from distq.settings import QuantizeSettings

# From here on a quantized stream stays so near the source's that a size needs none of its own.
NEAR_THE_SOURCE_BITS = 8


def sizes(settings: QuantizeSettings) -> dict[str, QuantizeSettings]:
    """By its name, each size's own job. A job of one size has no name."""
    if settings.sizes is None:
        return {"": settings}
    parent, found = Path(settings.mlx_path), {}
    if (parent.expanduser() / "config.json").exists():
        raise UsageError(
            f"{parent} holds a model, and several sizes need a folder to hold theirs. "
            "Choose another --mlx-path."
        )
    for name, one in settings.each_size.items():
        folder = f"{_model_name(settings.model)}-{name}"
        one = replace(one, mlx_path=str(parent / folder))
        if (repository := settings.upload_repo) is not None:
            owner = repository.removesuffix("/")
            one = replace(
                one, upload_repo=f"{owner}-{name}" if "/" in owner else f"{owner}/{folder}"
            )
        is_near = name.endswith("bit") and one.bits >= NEAR_THE_SOURCE_BITS
        if is_near and not (one.recipe.tesseraq_steps or one.time):  # which need a stream anyway
            one = replace(one, correction=bool(one.correction))
        found[name] = one
    return found


def _model_name(model: str) -> str:
    """Without the precision that the Hub's copies of an unquantized model have in their names."""
    local = Path(model).expanduser()
    name = local.resolve().name if local.is_dir() else model.rstrip("/").rpartition("/")[2]
    return re.sub(r"(?i)-(bf16|fp16|fp32|fp8)$", "", name)
