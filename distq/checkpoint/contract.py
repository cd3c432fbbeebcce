"""What mlx-lm, mlx-vlm, LM Studio and MLX Swift require of a checkpoint, taken together.

Only the config and the headers are read. docs/sources.md says which loader needs what.
"""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distq.checkpoint import swift
from distq.errors import DistqError
from distq.settings import BITS, GROUP_SIZES
from distq.sources.headers import INDEX_NAME, Header, Tensor, read_header, read_index

_Json = dict[str, Any]

# By mode, its pairs of bits and group size.
_MODES = {
    "affine": [(bits, size) for bits in BITS for size in GROUP_SIZES],
    "mxfp4": [(4, 32)],
    "nvfp4": [(4, 16)],
    "mxfp8": [(8, 32)],
}
# MLX Swift takes any other key for a layer's name.
_NOT_LAYERS = ("bits", "group_size", "mode", "quant_method", "linear_class", "quantization_mode")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_VISION_WORDS = ("vision", "visual", "vit", "vpm", "image", "img", "patch")
_REDO = "Quantize the source again."


def violations(folder: Path) -> list[str]:
    """Why some loader would refuse or misread this checkpoint: each a cause, then a remedy."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        config = None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        return ['There is no readable config.json with a "model_type". Restore it.']
    found = list(_of_small_files(folder, config))
    try:
        index = read_index(folder)
        files = sorted(folder.glob("model*.safetensors"))
        headers = {file.name: read_header(file) for file in files}
    except DistqError as error:
        return [*found, str(error)]
    found += _of_shards(folder, headers, index)
    tensors = {name: t for header in headers.values() for name, t in header.tensors.items()}
    if tensors:
        found += _of_quantization(config, tensors)
        found += _of_vision(config, tensors)
    return found


def _of_small_files(folder: Path, config: _Json) -> Iterator[str]:
    if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        yield "There are no tokenizer files. Copy them from the source."
    if (code := config.get("model_file")) and not (folder / str(code)).is_file():
        yield f"config.json names the model_file {code}, which is absent. Copy it from the source."


def _of_shards(
    folder: Path, headers: dict[str, Header], index: dict[str, str] | None
) -> Iterator[str]:
    if not headers:
        yield (
            "No file is named model*.safetensors, and mlx-lm reads no others. "
            "Rename the shards, or restore them."
        )
        return
    present = {str(file.relative_to(folder)) for file in folder.rglob("*.safetensors")}
    listed = set(index.values() if index else headers)
    if absent := listed - present:
        yield f"{INDEX_NAME} lists {_some(absent)}, not in the folder. Restore what is missing."
    if stray := present - (listed & headers.keys() or headers.keys()):
        yield (
            f"{_some(stray)}: not among the model's shards, yet some loaders read every "
            "safetensors file. Move such files out of the folder."
        )
    if unmarked := {name for name, h in headers.items() if h.metadata.get("format") != "mlx"}:
        yield (
            f'{_some(unmarked)}: no "format": "mlx" in the metadata, which LM Studio needs. '
            "Save the shards again with it."
        )
    counts = Counter(name for header in headers.values() for name in header.tensors)
    if twice := {name for name, count in counts.items() if count > 1}:
        yield f"{_some(twice)}: in several shards, and loaders pick any. Remove the stale shard."
    if index and not absent:
        held = {(name, file) for file in listed & headers.keys() for name in headers[file].tensors}
        if wrong := {name for name, _ in held ^ index.items()}:
            yield f"{INDEX_NAME} and the shards disagree on {_some(wrong)}. Restore both."


def _of_quantization(config: _Json, tensors: dict[str, Tensor]) -> Iterator[str]:
    quantization: Any = config.get("quantization")
    packed = {
        name.rpartition(".")[0]
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.dtype == "U32"
    }
    if quantization is None:
        if packed:
            yield f'Weights are packed, but config.json has no "quantization". {_REDO}'
        return
    if not _is_precision(quantization):
        yield f'"quantization" in config.json lacks bits and group_size that MLX has. {_REDO}'
        return
    entries = {key: entry for key, entry in quantization.items() if key not in _NOT_LAYERS}
    odd = {key for key, e in entries.items() if not (isinstance(e, bool) or _is_precision(e))}
    if odd:
        yield (
            f'"quantization" in config.json holds {_some(odd)}, which MLX Swift cannot read. '
            "Give each layer both bits and group_size, and move other keys out."
        )
    named = {path for path, entry in entries.items() if entry and f"{path}.weight" in tensors}
    by_problem: dict[str, set[str]] = {}
    for path in (packed | named) - odd:
        entry = entries.get(path, True)
        if problem := _layer_problem(path, quantization if entry is True else entry, tensors):
            by_problem.setdefault(problem, set()).add(path)
    for problem, paths in sorted(by_problem.items()):
        yield f"{_some(paths)}: {problem}. {_REDO}"
    yield from _of_dtypes(packed, tensors)
    yield from swift.violations(config, packed)


def _layer_problem(path: str, entry: Any, tensors: dict[str, Tensor]) -> str | None:
    weight, scales, biases = (tensors.get(f"{path}.{k}") for k in ("weight", "scales", "biases"))
    if entry is False:
        return "packed, though config.json says not"
    if weight is None or weight.dtype != "U32":
        return "not packed, though config.json says so"
    if scales is None or not scales.shape or not weight.shape:
        return "packed, but without scales"
    affine = entry.get("mode", "affine") == "affine"
    if affine == (scales.dtype == "U8") or biases != (scales if affine else None):
        return "scales and biases do not fit the mode in config.json"
    words = scales.shape[-1] * entry["group_size"] * entry["bits"] // 32
    if weight.shape != (*scales.shape[:-1], words):
        return "shapes do not fit the bits and group_size in config.json"
    return None


def _of_dtypes(packed: set[str], tensors: dict[str, Tensor]) -> Iterator[str]:
    wide = {p for p in packed if (t := tensors.get(f"{p}.scales")) and t.dtype == "F32"}
    roots = tuple({path.partition(".")[0] + "." for path in wide})
    plain = Counter(
        tensor.dtype
        for name, tensor in tensors.items()
        if name.startswith(roots) and name.endswith(".weight")
    )
    if plain["BF16"] + plain["F16"] > plain["F32"]:
        yield (
            f"{_some(wide)}: float32 scales in a 16-bit model, which would then run in float32. "
            "Store scales and biases in the model's dtype."
        )


def _of_vision(config: _Json, tensors: dict[str, Tensor]) -> Iterator[str]:
    if config.get("vision_config") and not any(
        word in name for name in tensors for word in _VISION_WORDS
    ):
        yield (
            "config.json has a vision_config, but there are no vision weights, and LM Studio "
            "picks its loader by that key. Remove it, or quantize the source again with distq."
        )


def _is_precision(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    pairs = _MODES.get(str(entry.get("mode", "affine")), [])
    return (entry.get("bits"), entry.get("group_size")) in pairs


def _some(names: set[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
