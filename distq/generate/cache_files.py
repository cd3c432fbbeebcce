"""Prompt caches on disk: mlx-lm's format, with keys of ours added to its metadata."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache

from distq.errors import DistqError, first_line
from distq.generate.caches import UNKNOWN, Cache, form_of, length, probe
from distq.settings.generate import Request
from distq.sources.folder import ModelFolder

FORMAT_VERSION = 1
_REMEDY = "Make it again with --save-prompt-cache."


@dataclass(frozen=True)
class Owner:
    """The model of a cache. name: as the user gave it. digest: of its weights and adapter."""

    name: str
    folder: ModelFolder
    adapter: Path | None
    digest: str


def check_destination(name: str, folder: ModelFolder) -> Path:
    path = Path(name).expanduser()
    problem = None
    if path.suffix != ".safetensors":
        problem = "does not end in .safetensors, which mlx-lm needs"
    elif not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        problem = "is not in a folder that can be written to"
    elif path.parent.resolve().is_relative_to(folder.path):
        problem = "is inside the model, whose loaders would take it for weights"
    elif path.exists():
        try:
            _open(path)
        except DistqError:
            problem = "exists and is not a prompt cache"
    if problem:
        raise DistqError(f"--save-prompt-cache {name} {problem}. Choose another path.")
    return path


def save(path: Path, cache: Cache, owner: Owner) -> None:
    metadata = {
        "model": owner.name,
        "tokenizer_config": "{}",
        "distq_format_version": str(FORMAT_VERSION),
        "distq_model": owner.digest,
        "distq_folder": owner.folder.name,
        "distq_adapter": str(owner.adapter.resolve()) if owner.adapter else "",
        "distq_tokens": json.dumps(cache.tokens),
    }
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        save_prompt_cache(str(partial), cache.layers, metadata)
        partial.replace(path)
    except (OSError, RuntimeError, ValueError) as error:
        raise DistqError(
            f"Cannot write {path}: {first_line(error)}. Check the disk, or choose another path."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def maker_of(name: str) -> tuple[str, str | None]:
    """The model that a cache names, and its adapter."""
    metadata = _open(Path(name).expanduser())[1]
    given, whole = metadata.get("model"), metadata.get("distq_folder")
    # A relative path is right only in the folder where it was given; a whole one, until it moves.
    model = whole if whole and Path(whole).is_dir() else given
    if not model:
        raise DistqError(f"The prompt cache {name} does not name its model. Pass --model.")
    return model, metadata.get("distq_adapter") or None


def read(name: str, owner: Owner, request: Request) -> tuple[list[Any], list[int]]:
    """The layers and their tokens, after the checks that need no weights."""
    layers, metadata = _open(Path(name).expanduser())
    version = metadata.get("distq_format_version")
    if version not in (None, *map(str, range(1, FORMAT_VERSION + 1))):
        raise DistqError(f"{name} has format {version}, which is newer. Upgrade distq.")
    maker = metadata.get("model", owner.name)
    if version is not None:
        same = metadata.get("distq_model") == owner.digest
    else:
        same = maker == owner.name or Path(maker).expanduser().resolve() == owner.folder.path
    if not same:
        raise DistqError(
            f"The prompt cache {name} is from another model or adapter: {maker}, as it was then. "
            + _REMEDY
        )
    for layer in layers:
        stored = (layer.bits, layer.group_size) if hasattr(layer, "bits") else None
        if request.kv_bits and stored not in (None, (request.kv_bits, request.kv_group_size)):
            raise DistqError(
                f"{name} was saved with --kv-bits {layer.bits} --kv-group-size "
                f"{layer.group_size}. Give the same, or neither."
            )
    if request.max_kv_size not in (None, *(getattr(layer, "max_size", None) for layer in layers)):
        raise DistqError(f"{name} was saved with another --max-kv-size. Give the same, or none.")
    if version is None:
        return layers, [UNKNOWN] * max(map(length, layers))
    try:
        return layers, [int(token) for token in json.loads(metadata["distq_tokens"])]
    except (KeyError, ValueError, TypeError) as error:
        raise DistqError(f"{name} has lost the list of its tokens. {_REMEDY}") from error


def fitted(layers: list[Any], tokens: list[int], model: Any, request: Request) -> Cache:
    """mlx-lm records only a name, which may stand for another model by now."""
    expected = probe(model)
    if list(map(_heads, layers)) != list(map(_heads, expected)):
        raise DistqError(
            f"The prompt cache {request.prompt_cache_file} is from another model: its layers do "
            f"not match. {_REMEDY}"
        )
    for layer, like in zip(layers, expected, strict=True):
        if _heads(like) is not None:  # a CPU computes in float32, and a GPU in 16 bits

            def cast(array: mx.array, dtype: mx.Dtype = like.keys.dtype) -> mx.array:
                return array if array.dtype == mx.uint32 else array.astype(dtype)

            layer.keys, layer.values = tree_map(cast, (layer.keys, layer.values))
    # No later request has this form: one without the file must not inherit its settings.
    return Cache(model, (*form_of(request), None), layers, tokens)


def _heads(layer: Any) -> tuple[int, int] | None:
    """(count, width) of a layer's keys, if it has any."""
    keys = getattr(layer, "keys", None)
    if keys is None:
        return None
    if isinstance(keys, mx.array):
        return keys.shape[1], keys.shape[-1]
    return keys[0].shape[1], keys[1].shape[-1] * layer.group_size


def _open(path: Path) -> tuple[list[Any], dict[str, str]]:
    if not path.is_file():
        raise DistqError(f"There is no file {path}. Check --prompt-cache-file.")
    try:
        layers, metadata = load_prompt_cache(str(path), return_metadata=True)
        mx.eval([layer.state for layer in layers])
    except Exception as error:  # the reader trusts the file, so it fails in many ways
        raise DistqError(
            f"{path} is not a prompt cache that this mlx-lm reads: {first_line(error)}. {_REMEDY}"
        ) from error
    return layers, metadata or {}
