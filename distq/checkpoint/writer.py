"""Write shards, index, config and tokenizer files as stock MLX loaders expect them."""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx

from distq.errors import DistqError
from distq.methods.weights import Weights
from distq.settings import Precision
from distq.sources import companions, weight_files
from distq.sources.config import Config

_DTYPE_KEYS = ("dtype", "torch_dtype")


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
    quantization["mode"] = default.mode
    names_modes = any(precision.mode != "affine" for precision in layers.values())
    for path, precision in layers.items():
        if precision != default:
            quantization[path] = {"group_size": precision.group_size, "bits": precision.bits}
            quantization[path] |= {"mode": precision.mode} if names_modes else {}
    kept = restated(source, dtype)
    if not vision:  # a config must not promise weights that are not there
        kept.pop("vision_config", None)
    return kept | {"quantization": quantization, "quantization_config": quantization}


def write_small_files(folder: Path, copies: Mapping[str, bytes], config: Config) -> None:
    for name, content in copies.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def rewrite(file: Path, content: bytes) -> None:
    """Change a file of a finished checkpoint in one step, or not at all."""
    if file.exists() and file.read_bytes() == content:
        return
    partial = file.with_name(f".{file.name}.partial")
    try:
        with partial.open("wb") as opened:
            opened.write(content)
            opened.flush()
            os.fsync(opened.fileno())  # some disks report that they are full only now
        partial.replace(file)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise DistqError(
            f"Cannot write {file}: {error.strerror or error}. The checkpoint is as it was. Check "
            "the folder's free space and permissions; the same command then carries on."
        ) from error


def restated(config: Config, dtype: str) -> Config:
    """With our dtype, and without the source's quantization or paths, in sub-configs too."""
    kept: Config = companions.without_paths(config)
    kept.pop("quantization_config", None)
    kept.pop(weight_files.NAMING_KEY, None)
    for key, value in kept.items():
        if key in _DTYPE_KEYS:
            kept[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            kept[key] = restated(value, dtype)
    return kept
