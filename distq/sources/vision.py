"""Carry a vision tower over whole, so that mlx-vlm loads the checkpoint and mlx-lm still does.

The tower is all of mlx-vlm's model but its language model, so projectors and audio too. There is
no table of families: placeholders go through both loaders' `sanitize`, to find names for both.
"""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from distq.errors import first_line
from distq.methods.weights import Weights, cast_floats
from distq.sources import reading
from distq.sources.config import Config
from distq.sources.folder import ModelFolder
from distq.sources.reading import Shapes

_PARTS = ["text", "vision", "perceiver", "projector", "audio"]
_PREFIXES = ("", "model.")  # where mlx-lm's models look for a tower, to drop it


class NoTower(Exception):
    """Says why only the language model can be kept."""


@dataclass(frozen=True)
class Tower:
    """placeholders: under mlx-vlm's names, which are stored behind `prefix`.

    aliases: by mlx-vlm's path for a layer, mlx-lm's, where they differ.
    copies: by path, the layer that it repeats. mlx-vlm may need a tied head stored again.
    """

    placeholders: Weights
    prefix: str
    aliases: dict[str, str]
    copies: dict[str, str]
    sanitize: Callable[[Weights], Weights]

    def stored_bytes(self, dtype: mx.Dtype) -> int:
        return sum(cast_floats(array, dtype).nbytes for array in self.placeholders.values())

    def open(self, folder: ModelFolder) -> Weights:
        """Lazy arrays, under the names to store."""
        arrays = reading.sanitized(
            reading.released(folder), self.sanitize, _shapes(self.placeholders)
        )
        found = {name: arrays[name] for name in self.placeholders if name in arrays}
        if not found:
            raise NoTower("its files hold no vision weights")
        reading.check(folder, _shapes(found), _shapes(self.placeholders), "vision weights")
        return {self.prefix + name: array for name, array in found.items()}


class LanguageOnly(nn.Module):  # type: ignore[misc]
    """The language model of a type that mlx-lm lacks, from mlx-vlm, called as mlx-lm's are."""

    def __init__(self, whole: nn.Module, sanitize: Callable[[Weights], Weights] = dict) -> None:
        super().__init__()
        self.language_model, self._sanitize = whole.language_model, sanitize
        for name in ("make_cache", "quant_predicate", "cast_predicate"):
            with contextlib.suppress(AttributeError, TypeError):  # GLM's cast_predicate raises
                setattr(self, name, getattr(self.language_model, name))

    def __call__(self, tokens: mx.array, cache: Any = None) -> Any:
        output = self.language_model(tokens, cache=cache)
        return getattr(output, "logits", output)

    @property
    def layers(self) -> Any:
        return self.language_model.layers

    def sanitize(self, weights: Weights) -> Weights:
        return {n: a for n, a in self._sanitize(weights).items() if n.startswith("language_model.")}


def language_model(config: Config) -> LanguageOnly:
    return LanguageOnly(*_build(config))


def find_tower(config: Config, model: nn.Module, shapes: Shapes) -> Tower:
    """From the config alone. model, shapes: mlx-lm's language model."""
    try:
        whole, sanitize = _build(config)
        expected = dict(tree_flatten(whole.parameters()))
        return _trace(expected, sanitize, getattr(model, "sanitize", dict), shapes)
    except NoTower:
        raise
    except Exception as error:  # each of mlx-vlm's models fails in its own way
        raise NoTower(f"mlx-vlm cannot build it ({first_line(error)})") from error


def _trace(
    expected: Weights,
    for_mlx_vlm: Callable[[Weights], Weights],
    for_mlx_lm: Callable[[Weights], Weights],
    shapes: Shapes,
) -> Tower:
    language = {name: mx.zeros(shape) for name, shape in shapes.items()}
    names = {id(array): name for name, array in language.items()}
    tower = {name: a for name, a in expected.items() if not name.startswith("language_model.")}
    seen = {name: a for name, a in for_mlx_vlm(language | tower).items() if name not in tower}
    origins = {name: names.get(id(array), name) for name, array in seen.items()}
    shifted = any(array.ndim == 1 and array.any() for array in seen.values())
    if shifted or set(origins.values()) != shapes.keys():
        raise NoTower("mlx-vlm and mlx-lm store its language model differently")
    moved = {_path(name): _path(origin) for name, origin in origins.items() if name != origin}
    copies = {path: of for path, of in moved.items() if origins.get(f"{of}.weight")}
    for prefix in _PREFIXES:
        stored = language | {prefix + name: array for name, array in tower.items()}
        if (
            tower
            and _shapes(for_mlx_lm(dict(stored))) == shapes
            and _shapes(for_mlx_vlm(dict(stored))) == _shapes(expected)
        ):
            return Tower(tower, prefix, moved, copies, for_mlx_vlm)
    raise NoTower("no one checkpoint with its tower suits both mlx-vlm and mlx-lm")


def _build(source: Config) -> tuple[nn.Module, Callable[[Weights], Weights]]:
    """mlx-vlm's model, unevaluated, and all that its loader does to a checkpoint's arrays."""
    from mlx_vlm import utils as mlx_vlm  # optional, and slow to import

    if source.get("model_file"):
        raise NoTower("mlx-vlm cannot run its custom code")
    config = copy.deepcopy(source)
    config.setdefault("text_config", config.pop("llm_config", {}))
    config.setdefault("vision_config", {})
    config.setdefault("audio_config", {})
    for level in (config, config["text_config"]):
        level.pop("quantization_config", None)
        level.pop("quantization", None)
    family, _ = mlx_vlm.get_model_and_args(config)
    arguments = family.ModelConfig.from_dict(config)
    arguments = mlx_vlm.update_module_configs(arguments, family, config, _PARTS)
    model = family.Model(arguments)

    def sanitize(weights: Weights) -> Weights:
        weights = mlx_vlm.sanitize_weights(model, weights)
        for kind, key in (("Vision", "vision"), ("Language", "text"), ("Audio", "audio")):
            part = getattr(family, f"{kind}Model", None)
            if part is not None and hasattr(arguments, f"{key}_config"):
                part_config = getattr(arguments, f"{key}_config")
                weights = mlx_vlm.sanitize_weights(part, weights, part_config)
        return weights

    return model, sanitize


def _shapes(arrays: Weights) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def _path(name: str) -> str:
    return name.rpartition(".")[0]
