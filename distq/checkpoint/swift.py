"""Where MLX Swift's definition of a model differs from mlx-lm's. Read from mlx-swift-lm 1441444.

Swift looks each layer's precision up under its own path for that layer, and infers nothing.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import mlx.core as mx

from distq.methods.weights import Weights
from distq.settings import Precision, QuantizeSettings
from distq.sources.config import Config
from distq.sources.folder import ModelFolder

# By type, how its text model's paths begin in mlx-lm, and how in Swift.
_PREFIXES = {
    "gemma3": ("language_model.", ""),
    "mistral3": ("language_model.", ""),
    "gemma3n": ("model.language_model.", "language_model."),
}
_COPIES_TIED_HEAD = ("gemma3", "gemma3_text")
_ONE_PRECISION_WITH_A_TOWER = ("gemma3",)
# mlx-lm splits this type's kv_b_proj into two layers, and would round a packed one a second time.
_JOINS_LATENT_ATTENTION = ("deepseek_v3",)
_KEYS, _VALUES = ".embed_q.weight", ".unembed_out.weight"


def with_defaults(settings: QuantizeSettings, folder: ModelFolder) -> QuantizeSettings:
    """One precision throughout, where Swift needs that and no flag says otherwise."""
    given = settings.embed_bits or settings.head_bits or settings.has_target
    if given or settings.uniform is False or not _needs_one_precision(folder):
        return settings
    return replace(settings, embed_bits=settings.bits, uniform=True)


def obstacle(folder: ModelFolder, layers: Mapping[str, Precision]) -> str | None:
    """Why Swift will not load this job's result, if no layout suits it and mlx-lm alike."""
    if _needs_one_precision(folder) and len(set(layers.values())) > 1:
        return (
            "MLX Swift's vision model of this type needs one precision in every layer, so Swift "
            "will load this checkpoint for text only. For images, give only --bits."
        )
    return None


def aliases(config: Config, paths: Collection[str]) -> Iterator[tuple[str, str]]:
    """(Swift's path, mlx-lm's) for the layers where they differ."""
    ours, theirs = _PREFIXES.get(config["model_type"], ("", ""))
    has_head = any(path.endswith("lm_head") for path in paths)
    for path in paths:
        if ours and path.startswith(ours):
            yield theirs + path.removeprefix(ours), path
        if config["model_type"] in _COPIES_TIED_HEAD and path.endswith("embed_tokens"):
            yield from [] if has_head else [("lm_head", path)]


def needs_plain(config: Config, path: str) -> bool:
    joins = config["model_type"] in _JOINS_LATENT_ATTENTION
    return joins and f"{path}.weight".endswith((_KEYS, _VALUES))


def joined(config: Config, arrays: Weights) -> Weights:
    """Rejoin layers that mlx-lm splits and MLX Swift needs whole, so that both read the block."""
    arrays = dict(arrays)
    for name in [n for n in arrays if needs_plain(config, n.removesuffix(".weight"))]:
        prefix = name.removesuffix(_KEYS)
        packed = any(
            prefix + half.replace("weight", "scales") in arrays for half in (_KEYS, _VALUES)
        )
        if name.endswith(_KEYS) and not packed:
            halves = [arrays.pop(name).swapaxes(-1, -2), arrays.pop(prefix + _VALUES)]
            arrays[f"{prefix}.kv_b_proj.weight"] = mx.concatenate(halves, 1).flatten(0, 1)
    return arrays


def violations(config: Config, packed: Collection[str]) -> Iterator[str]:
    """For the loaders' contract. packed: paths of the quantized layers."""
    entries = config["quantization"]

    def precision(path: str) -> tuple[object, object]:
        entry = entries[path] if isinstance(entries.get(path), dict) else entries
        return entry.get("bits"), entry.get("group_size")

    for theirs, ours in aliases(config, sorted(packed)):
        if precision(theirs) != precision(ours):
            yield (
                f'MLX Swift knows {ours} as {theirs}, which "quantization" in config.json gives '
                "another precision. Repeat the layer's entry under that name."
            )
            break


def _needs_one_precision(folder: ModelFolder) -> bool:
    return folder.keeps_vision and folder.config["model_type"] in _ONE_PRECISION_WITH_A_TOWER
