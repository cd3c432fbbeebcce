"""Which stock loader runs a model, mlx-lm or else mlx-vlm, and which settings that one reads."""

import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
from typing import Any

from mlx_lm.utils import MODEL_REMAPPING

from distq.errors import DistqError

Config = dict[str, Any]


def is_known(model_type: str) -> bool:
    """Whether mlx-lm has a model of this type."""
    module = MODEL_REMAPPING.get(model_type, model_type)
    return "." not in module and importlib.util.find_spec(f"mlx_lm.models.{module}") is not None


def needs_mlx_vlm(config: Config) -> bool:
    if config.get("model_file"):
        return False
    # mlx-lm gives every block an indexer, so it does not load a GLM whose blocks share theirs.
    shares = config.get("index_topk_freq") not in (None, 1) or config.get("index_topk_pattern")
    shares = "shared" in config["indexer_types"] if config.get("indexer_types") else shares
    kind = config["model_type"]
    return not is_known(kind) or (kind == "glm_moe_dsa" and bool(shares))


def require_mlx_vlm(name: str, why: str, otherwise: str = "") -> None:
    if importlib.util.find_spec("mlx_vlm") is None:
        raise DistqError(
            f"{name} {why}, so it needs mlx-vlm. Install that on this host: pip install mlx-vlm. "
            f"{otherwise}".strip()
        )


def mlx_vlm_family(model_type: str) -> Any:
    """mlx-vlm's package for a type. None if it has none, or is not installed."""
    try:
        from mlx_vlm.utils import get_model_type  # optional, and slow to import

        return importlib.import_module(
            f"mlx_vlm.models.{get_model_type({'model_type': model_type})}"
        )
    except ImportError:
        return None


def loader_fields(config: Config) -> dict[str, object]:
    """The keys that the model's loader reads for the language model, with its defaults."""
    if needs_mlx_vlm(config):
        family = mlx_vlm_family(config["model_type"])
        kinds = [getattr(family, "TextConfig", getattr(family, "ModelConfig", None))]
    else:
        kinds = _arguments_of_mlx_lm(config["model_type"])
    fields = (
        f for kind in kinds if dataclasses.is_dataclass(kind) for f in dataclasses.fields(kind)
    )
    return {f.name: f.default for f in fields if f.name not in ("model_type", "text_config")}


def _arguments_of_mlx_lm(model_type: str) -> list[Any]:
    try:
        with contextlib.redirect_stdout(None):  # one prints and exits for want of a package
            module = importlib.import_module(
                f"mlx_lm.models.{MODEL_REMAPPING.get(model_type, model_type)}"
            )
        if "text_config" not in module.ModelArgs.__dataclass_fields__:
            return [module.ModelArgs]
    except (ImportError, AttributeError, SystemExit):
        return []
    used = {inspect.getmodule(member) for member in vars(module).values()}
    inner = sorted((m for m in used if m and "mlx_lm.models" in m.__name__), key=str)
    return [member for one in inner for member in vars(one).values() if isinstance(member, type)]
