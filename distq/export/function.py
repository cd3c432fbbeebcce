"""A checkpoint as one MLX function, with its tokenizer in the file's metadata.

    logits, *cache = function(tokens, offset, slots, *cache)

tokens: (1, length) uint32. offset: how many tokens the cache holds, an int32 scalar.
slots: 0 to capacity − 1, int32. cache: each layer's keys and values, (1, heads, capacity, width).
"""

import os
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as stock

from distq.errors import DistqError, first_line
from distq.export.shapeless import CAPACITY, LENGTH, SlotCache, any_length
from distq.export.tokenizer_tables import tokenizer_lines
from distq.generate.caches import probe
from distq.settings.export import ExportSettings
from distq.sources.folder import ModelFolder, locate
from distq.sources.loading import load_tokenizer, load_whole

FORMAT_VERSION = 1
# The check's calls: tokens taken in, and the cache's capacity. None is a size that was traced.
_TRIAL = ((5, 8), (1, 8), (3, 16))


def export(settings: ExportSettings) -> Path:
    """The file takes its place only once it has been imported again, and agrees with the model."""
    folder = locate(settings.checkpoint)
    output = _destination(settings, folder)
    tables = tokenizer_lines(load_tokenizer(folder, settings.trust_remote_code), folder.name)
    model = load_whole(folder, settings.trust_remote_code)
    if settings.dtype is not None:
        model.set_dtype(getattr(mx, settings.dtype))
    partial = output.with_name(f".{os.getpid()}.{output.name}")
    try:
        _write(model, partial, [f"context {folder.context_length or 0}", *tables])
        partial.replace(output)
    except OSError as error:
        raise DistqError(f"Cannot write {output}: {error.strerror}. Check the disk.") from error
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise DistqError(
            f"{folder.name} (model type {folder.config['model_type']}) cannot be exported: "
            f"{first_line(error)}. Run it with distq generate."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
    return output


def _destination(settings: ExportSettings, folder: ModelFolder) -> Path:
    beside = folder.name if folder.revision is None else folder.name.rpartition("/")[2]
    output = Path(settings.output or f"{beside}.mlxfn").expanduser()
    if output.suffix != ".mlxfn" or output.is_dir():
        raise DistqError(f"{output} is not a file name that ends in .mlxfn. Check --output.")
    if not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise DistqError(f"{output} is not in a folder that can be written to. Check --output.")
    if output.exists() and not settings.overwrite:
        raise DistqError(f"{output} exists. Pass --overwrite, or choose another --output.")
    return output


def _write(model: Any, file: Path, lines: list[str]) -> None:
    layers = probe(model)
    for layer in layers:
        if type(layer) not in (stock.KVCache, stock.RotatingKVCache):
            raise ValueError(f"its state is a {type(layer).__name__}, not keys and values")
    windows = [getattr(layer, "max_size", None) for layer in layers]
    likes = [array for layer in layers for array in (layer.keys, layer.values)]
    shapes = [f"cache {a.shape[1]} {a.shape[3]} {str(a.dtype).split('.')[-1]}" for a in likes]
    tokens = mx.arange(1, 1 + sum(count for count, _ in _TRIAL), dtype=mx.uint32)[None]
    # This also evaluates the constants that a model keeps beside its weights.
    expected = model(tokens, cache=stock.make_prompt_cache(model))
    mx.eval(model.parameters())
    mx.eval(expected)

    def forward(tokens: mx.array, offset: mx.array, slots: mx.array, *held: mx.array) -> Any:
        steps = mx.cumsum(mx.ones_like(tokens.squeeze(0), dtype=mx.int32), inclusive=False)
        ages = mx.expand_dims(offset + steps, 1) - slots
        caches = [
            SlotCache(keys, values, offset, ages, window)
            for keys, values, window in zip(held[::2], held[1::2], windows, strict=True)
        ]
        with any_length(steps):
            logits = model(tokens, cache=caches)
        return [logits, *(array for cache in caches for array in (cache.keys, cache.values))]

    empty = [like[:, :, :0] for like in likes]
    example = _arguments(mx.zeros((1, LENGTH), mx.uint32), 0, empty, CAPACITY)
    metadata = "\n".join([f"distq-export {FORMAT_VERSION}", *shapes, *lines])
    mx.export_function(str(file), forward, *example, shapeless=True, metadata=metadata)
    _check(file, tokens, empty, expected)


def _arguments(
    tokens: mx.array, offset: int, cache: list[mx.array], capacity: int
) -> list[mx.array]:
    grown = [mx.pad(a, [(0, 0), (0, 0), (0, capacity - a.shape[2]), (0, 0)]) for a in cache]
    return [tokens, mx.array(offset, mx.int32), mx.arange(capacity, dtype=mx.int32), *grown]


def _check(file: Path, tokens: mx.array, cache: list[mx.array], expected: mx.array) -> None:
    function: Any = mx.import_function(str(file))
    found, offset = [], 0
    for count, capacity in _TRIAL:
        arguments = _arguments(tokens[:, offset : offset + count], offset, cache, capacity)
        logits, *cache = function(*arguments)
        found.append(np.array(logits.astype(mx.float32)))
        offset += count
    wanted = np.array(expected.astype(mx.float32))
    error = np.linalg.norm(np.concatenate(found, axis=1) - wanted) / np.linalg.norm(wanted)
    if not error < (1e-3 if expected.dtype == mx.float32 else 0.1):
        raise ValueError(f"at other lengths its logits are off by {error:.1%}")
