"""Write shards, index, config and tokenizer files as stock MLX loaders expect them."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import mlx.core as mx
from safetensors import safe_open

from distq.checkpoint import companions
from distq.errors import DistqError
from distq.methods.draft import Weights
from distq.models.folder import Config, ModelFolder
from distq.models.headers import INDEX_NAME
from distq.settings import Precision

# A shard is held in memory while it is written.
SHARD_BYTES = 2**30
_DTYPE_KEYS = ("dtype", "torch_dtype")


def write_weights(folder: Path, parts: Iterable[Weights]) -> int:
    """Write shards and their index, then read the headers back. Returns the arrays' bytes."""
    contents: list[dict[str, tuple[int, ...]]] = []
    total = 0
    for shard in _shards(parts):
        save_arrays(folder / f"{len(contents)}.safetensors", shard, {"format": "mlx"})
        contents.append({name: array.shape for name, array in shard.items()})
        total += sum(array.nbytes for array in shard.values())
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(contents):
        suffix = f"-{number + 1:05}-of-{len(contents):05}" if len(contents) > 1 else ""
        file = (folder / f"{number}.safetensors").rename(folder / f"model{suffix}.safetensors")
        with safe_open(file, "numpy") as written:
            names = written.keys()
            if {name: tuple(written.get_slice(name).get_shape()) for name in names} != shapes:
                raise DistqError(f"{file} does not read back as it was written. Check the disk.")
        weight_map |= dict.fromkeys(shapes, file.name)
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
    (folder / INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")
    return total


def save_arrays(file: Path, arrays: Weights, metadata: dict[str, str]) -> None:
    mx.eval(arrays)
    try:
        mx.save_safetensors(str(file), arrays, metadata)
    except RuntimeError as error:  # MLX does not say why a write failed
        if shutil.disk_usage(file.parent).free < sum(array.nbytes for array in arrays.values()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise OSError(str(error)) from error


def quantized_config(
    source: Config,
    default: Precision,
    layers: Mapping[str, Precision],
    dtype: str,
    vision: bool = False,
) -> Config:
    """The source's raw config with our keys added; transformers would rearrange the others."""
    quantization: Config = {"group_size": default.group_size, "bits": default.bits}
    quantization["mode"] = "affine"
    for path, precision in layers.items():
        if precision != default:
            quantization[path] = {"group_size": precision.group_size, "bits": precision.bits}
    kept = _restated(source, dtype)
    if not vision:  # a config must not promise weights that are not there
        kept.pop("vision_config", None)
    return kept | {"quantization": quantization, "quantization_config": quantization}


def write_small_files(folder: Path, source: ModelFolder, config: Config) -> None:
    companions.copy(source.path, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _restated(config: Config, dtype: str) -> Config:
    """With our dtype, and without the source's quantization or paths, in sub-configs too."""
    kept = companions.without_paths(config)
    kept.pop("quantization_config", None)
    for key, value in kept.items():
        if key in _DTYPE_KEYS:
            kept[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            kept[key] = _restated(value, dtype)
    return kept


def _shards(parts: Iterable[Weights]) -> Iterator[Weights]:
    shard: Weights = {}
    size = 0
    for part in parts:
        for name in sorted(part):
            array = part.pop(name)
            if shard and size + array.nbytes > SHARD_BYTES:
                yield shard
                shard, size = {}, 0
            shard[name] = array
            size += array.nbytes
    yield shard
