"""Let a model's own forward pass be traced once, for every prompt length and cache size.

MLX's shapeless export replays each operation on new shapes. That fails where a model writes the
length into a shape, and for slices, on which MLX builds RoPE and more on a CPU. While tracing,
those operations are replaced by forms that keep no length.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

# The sizes that are traced: primes, so that no other axis is taken for them.
LENGTH, CAPACITY = 19, 53


class SlotCache:
    """A layer's KV cache of fixed capacity. Slots beyond the tokens so far are masked."""

    def __init__(
        self, keys: mx.array, values: mx.array, offset: mx.array, ages: mx.array, window: int | None
    ) -> None:
        """keys, values: (1, heads, capacity, width). ages: position − slot, for each pair."""
        self.keys, self.values, self.offset = keys, values, offset
        self._ages, self._window = ages, window

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.keys = mx.slice_update(self.keys, keys, self.offset[None], (2,))
        self.values = mx.slice_update(self.values, values, self.offset[None], (2,))
        self.offset = self._ages.max() + 1  # slot 0's age at the last token is its position
        return self.keys, self.values

    def make_mask(self, _: int, window_size: int | None = None, **__: object) -> mx.array:
        window = window_size or self._window
        return (self._ages >= 0) & (self._ages < window) if window else self._ages >= 0


@contextlib.contextmanager
def any_length(steps: mx.array) -> Iterator[None]:
    """steps: 0, 1, … for each token, computed from the traced input."""
    reshape, arange = mx.reshape, mx.arange

    def free_reshape(array: mx.array, *shape: Any) -> mx.array:
        sizes = list(shape[0] if isinstance(shape[0], Sequence) else shape)
        if LENGTH in sizes or CAPACITY in sizes:
            rest = array.size // abs(math.prod(sizes))
            sizes = [-1 if n in (LENGTH, CAPACITY) else rest if n == -1 else n for n in sizes]
        return reshape(array, sizes)

    def free_arange(*bounds: Any, **options: Any) -> mx.array:
        return steps if bounds == (LENGTH,) and not options else arange(*bounds, **options)

    def rope(x: mx.array, dims: int, *, offset: Any, scale: float, **form: Any) -> mx.array:
        return _rotated(x, dims, (offset + steps).astype(mx.float32) * scale, **form)

    stand_ins: list[tuple[Any, str, Callable[..., Any]]] = [
        (mx, "reshape", free_reshape),
        (mx.array, "reshape", free_reshape),
        (mx, "split", _split),
        (mx.array, "split", _split),
        (mx, "arange", free_arange),
        (mx, "dequantize", _dequantize),
        (mx.fast, "rope", rope),
        (mx.fast, "scaled_dot_product_attention", _attention),
    ]
    with contextlib.ExitStack() as restore:
        for owner, name, stand_in in stand_ins:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stand_in)
        yield


def _columns(x: mx.array, indices: Any) -> mx.array:
    chosen = np.asarray(indices, np.int32).reshape(*[1] * (x.ndim - 1), -1)
    return mx.take_along_axis(x, mx.array(chosen), axis=-1)


def _split(x: mx.array, indices_or_sections: Any, axis: int = 0) -> list[mx.array]:
    parts = np.split(np.arange(x.shape[axis]), indices_or_sections)
    return [_columns(x.swapaxes(axis, -1), part).swapaxes(axis, -1) for part in parts]


def _rotated(
    x: mx.array,
    dims: int,
    positions: mx.array,
    traditional: bool,
    base: float | None,
    freqs: mx.array | None = None,
) -> mx.array:
    """x: (…, length, width). Each of the first `dims` columns turns with its partner."""
    half = dims // 2
    rates = 1 / np.array(freqs) if base is None else base ** (-np.arange(half) / half)
    first = np.arange(half) * (2 if traditional else 1)
    second = first + (1 if traditional else half)
    partner, signed = np.arange(x.shape[-1]), np.zeros(x.shape[-1], np.float32)
    partner[first], partner[second] = second, first
    signed[first], signed[second] = -rates, rates
    angles = mx.expand_dims(positions, 1) * mx.array(signed)
    return (x * mx.cos(angles) + _columns(x, partner) * mx.sin(angles)).astype(x.dtype)


def _attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: mx.array, sinks: object = None
) -> mx.array:
    if sinks is not None or getattr(mask, "dtype", None) != mx.bool_:
        raise ValueError("its attention has sinks or a mask of its own")
    q = mx.unflatten(q * scale, 1, (k.shape[1], -1))
    scores = mx.where(mask, q @ mx.expand_dims(k, 2).swapaxes(-1, -2), mx.finfo(q.dtype).min)
    return mx.flatten(mx.softmax(scores, axis=-1, precise=True) @ mx.expand_dims(v, 2), 1, 2)


def _dequantize(
    w: mx.array, scales: mx.array, biases: mx.array, group_size: int, bits: int, mode: str
) -> mx.array:
    """For embeddings. Codes are a little-endian bit stream, so one may lie across two words."""
    if mode != "affine":
        raise ValueError(f"its embeddings are stored as {mode}")
    columns = np.arange(scales.shape[-1] * group_size)
    word, bit = np.divmod(columns * bits, 32)
    shift = mx.array(bit.astype(np.uint32))
    spill = _columns(w, np.minimum(word + 1, w.shape[-1] - 1)) << 1 << (31 - shift)
    codes: mx.array = ((_columns(w, word) >> shift) | spill) & (2**bits - 1)
    group = columns // group_size
    return codes.astype(scales.dtype) * _columns(scales, group) + _columns(biases, group)
