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
from distq.events import Listener, Notice
from distq.export.check import CALLS, Check
from distq.export.shapeless import CAPACITY, LENGTH, SlotCache, any_length
from distq.export.tokenizer_tables import tokenizer_lines
from distq.generate.caches import probe
from distq.generate.runtime import computes_in
from distq.settings.export import ExportSettings
from distq.sources.folder import ModelFolder
from distq.sources.loading import load_whole
from distq.sources.locating import locate
from distq.sources.tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 1


def export(settings: ExportSettings, report: Listener) -> Path:
    """The file takes its place only once it has been imported again, and agrees with the model."""
    folder = locate(settings.checkpoint)
    output = _destination(settings, folder)
    tokenizer = load_tokenizer(folder, settings.trust_remote_code)
    tables = tokenizer_lines(tokenizer, folder.name)
    partial = output.with_name(f".{os.getpid()}.{output.name}")
    try:
        model, check = _prepared(settings, folder, tokenizer, report)
        _write(model, check, partial, [f"context {folder.context_length or 0}", *tables])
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


def _prepared(
    settings: ExportSettings, folder: ModelFolder, tokenizer: Tokenizer, report: Listener
) -> tuple[Any, Check]:
    """The model in the float type to export."""
    exact = Check.of(load_whole(folder, settings.trust_remote_code), tokenizer)
    if not np.isfinite(exact.exact).all():
        raise DistqError(f"The output of {folder.name} is not finite. Check it with distq verify.")
    model = load_whole(folder, settings.trust_remote_code)
    if settings.dtype is not None:
        model.set_dtype(getattr(mx, settings.dtype))
    if (check := exact.allowing_for(model)).is_too_coarse:
        how = f"strays by a KL of {check.noise:.2g}" if np.isfinite(check.noise) else "overflows"
        cause = f"In {computes_in(model)} on this device, {folder.name} itself {how}"
        if settings.dtype is not None:
            raise DistqError(f"{cause}. Pass --dtype float32.")
        report(Notice(f"{cause}, so it is exported in float32."))
        model.set_dtype(mx.float32)
        check = exact.allowing_for(model)
    return model, check


def _write(model: Any, check: Check, file: Path, lines: list[str]) -> None:
    layers = probe(model)
    for layer in layers:
        if type(layer) not in (stock.KVCache, stock.RotatingKVCache):
            raise ValueError(f"its state is a {type(layer).__name__}, not keys and values")
    windows = [getattr(layer, "max_size", None) for layer in layers]
    likes = [array for layer in layers for array in (layer.keys, layer.values)]
    shapes = [f"cache {a.shape[1]} {a.shape[3]} {str(a.dtype).split('.')[-1]}" for a in likes]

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
    check.require(_logits(file, check.tokens, empty))


def _arguments(
    tokens: mx.array, offset: int, cache: list[mx.array], capacity: int
) -> list[mx.array]:
    grown = [mx.pad(a, [(0, 0), (0, 0), (0, capacity - a.shape[2]), (0, 0)]) for a in cache]
    return [tokens, mx.array(offset, mx.int32), mx.arange(capacity, dtype=mx.int32), *grown]


def _logits(file: Path, tokens: mx.array, cache: list[mx.array]) -> mx.array:
    function: Any = mx.import_function(str(file))
    found, offset = [], 0
    for count, capacity in CALLS:
        arguments = _arguments(tokens[:, offset : offset + count], offset, cache, capacity)
        logits, *cache = function(*arguments)
        mx.eval(logits, cache)
        found.append(logits)
        offset += count
    return mx.concatenate(found, axis=1)
