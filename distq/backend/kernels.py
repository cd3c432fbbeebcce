"""Stand-ins for the MLX operations that are slow on a Linux CPU.

That build evaluates exp one element at a time, so once matmul runs on OpenBLAS, softmax and
activations take almost half of a forward pass. The stand-ins give the same float32 values, to
about 1e-5, from arithmetic that a compiler vectorises. Other devices are left alone.
"""

import contextlib
import contextvars
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from distq.backend import compute, device

_sigmoid, _tanh = mx.sigmoid, mx.tanh
_attention = mx.fast.scaled_dot_product_attention

_fused = functools.partial(mx.compile, shapeless=True)
# Smaller powers are lost in any sum with 1, and would lead to denormals, which are slow.
_LEAST_EXPONENT = -32.0
_MASKED = -1e7
_SATURATED = 10.0  # tanh is 1 in float32


_per_thread = threading.local()
_differentiating = contextvars.ContextVar("differentiating", default=False)


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Let the stand-ins evaluate their inputs, which a gradient needs anyway."""
    token = _differentiating.set(True)
    try:
        yield
    finally:
        _differentiating.reset(token)


def is_differentiating() -> bool:
    return _differentiating.get()


def _constant(x: mx.array) -> mx.array:
    """A copy that MLX will fuse, as it does nothing that stems from a gradient's variables."""
    if _differentiating.get():
        with contextlib.suppress(ValueError):  # inside a function that is being fused
            return compute.detached(x)
    return mx.stop_gradient(x)


def _decay(x: mx.array) -> mx.array:
    """e^x for x ≤ 0, as (e^r)^64 with r small enough for a short series."""
    above = x - _LEAST_EXPONENT
    r = ((above + mx.abs(above)) * 0.5 + _LEAST_EXPONENT) * (1 / 64)  # max() would not vectorise
    power = 1 + r * (1 / 7)
    for term in (6, 5, 4, 3, 2, 1):
        power = 1 + r * (1 / term) * power
    for _ in range(6):
        power = power * power
    return power


@_fused
def _rational_tanh(x: mx.array) -> mx.array:
    """Lambert's continued fraction gives tanh(x / 2) = odd / even, and one doubling the rest."""
    size = mx.abs(x)
    room = _SATURATED - size
    half = 0.5 * _SATURATED - 0.25 * (room + mx.abs(room))  # min() would not vectorise
    square = half * half
    odd = half * (135135 + square * (17325 + square * (378 + square)))
    even = 135135 + square * (62370 + square * (3150 + square * 28))
    whole = odd * odd + even * even
    return x * (whole - mx.square(even - odd)) / ((size + 1e-30) * whole)


def _is_float(x: object) -> bool:
    return isinstance(x, mx.array) and x.dtype in (mx.float32, mx.bfloat16)


def _fast_tanh(x: mx.array, **options: Any) -> mx.array:
    if not _is_float(x):
        return _tanh(x, **options)
    if x.dtype != mx.float32:
        return _fast_tanh(x.astype(mx.float32)).astype(x.dtype)
    # The slope is attached by hand: mx.custom_function fails inside models' compiled functions.
    fixed = _constant(x)
    value = _rational_tanh(fixed)
    return value + (x - fixed) * (1 - value * value)


def _fast_sigmoid(x: mx.array, **options: Any) -> mx.array:
    if not _is_float(x):
        return _sigmoid(x, **options)
    return (0.5 + 0.5 * _fast_tanh(0.5 * x.astype(mx.float32))).astype(x.dtype)


@_fused
def _fast_gelu(x: mx.array) -> mx.array:
    """GELU by tanh, without the slow pow() that MLX's own has for the cube."""
    return 0.5 * x * (1 + _fast_tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


@_fused
def _powers(scores: mx.array, peak: mx.array) -> mx.array:
    return _decay(scores - peak)


def _bands(length: int) -> list[tuple[int, int]]:
    """A band of queries never sees later keys, which saves up to half of the work."""
    band = max(64, length // 8)
    return [(start, min(start + band, length)) for start in range(0, length, band)]


@mx.custom_function
def _attend(q: mx.array, k: mx.array, v: mx.array) -> list[mx.array]:
    """q: (batch, key heads, length, sharing, size). Also returns what the gradient needs."""
    q, k, v, outputs, kept = _constant(q), _constant(k), _constant(v), [], []
    for start, stop in _bands(q.shape[2]):
        scores = q[:, :, start:stop].flatten(2, 3) @ k[:, :, :stop].swapaxes(-1, -2)
        future = (np.arange(start, stop)[:, None, None] < np.arange(stop)) * np.float32(_MASKED)
        scores = (mx.unflatten(scores, 2, (stop - start, -1)) + mx.array(future)).flatten(2, 3)
        powers = _powers(scores, scores.max(-1, keepdims=True))
        inverse = 1 / powers.sum(-1, keepdims=True)
        outputs.append(powers @ v[:, :, :stop] * inverse)  # dividing here is the smaller job
        kept += [powers, inverse]
    return [mx.concatenate(outputs, axis=2), *kept]


@_attend.vjp
def _attend_gradient(
    primals: tuple[mx.array, ...], pulls: list[mx.array], outputs: list[mx.array]
) -> tuple[mx.array, ...]:
    (q, k, v), sharing = primals, primals[0].shape[3]
    of_q: list[mx.array] = []
    of_k, of_v = mx.zeros_like(k[:, :, :0]), mx.zeros_like(v[:, :, :0])
    for band, (start, stop) in enumerate(_bands(q.shape[2])):
        rows = slice(start * sharing, stop * sharing)
        (powers, inverse) = outputs[2 * band + 1 :][:2]
        pull, grown = pulls[0][:, :, rows] * inverse, [(0, 0), (0, 0), (0, stop - start), (0, 0)]
        mean = (pull * outputs[0][:, :, rows]).sum(-1, keepdims=True)
        scores = powers * (pull @ v[:, :, :stop].swapaxes(-1, -2) - mean)
        of_q.append(scores @ k[:, :, :stop])
        of_k = mx.pad(of_k, grown) + scores.swapaxes(-1, -2) @ q[:, :, start:stop].flatten(2, 3)
        of_v = mx.pad(of_v, grown) + powers.swapaxes(-1, -2) @ pull
    return mx.concatenate(of_q, axis=2).reshape(q.shape), of_k, of_v


def _fast_attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, **options: Any
) -> mx.array:
    if q.dtype == k.dtype == v.dtype != mx.float32 and not isinstance(mask, mx.array):
        wide = (x.astype(mx.float32) for x in (q, k, v))  # as a GPU's kernel does inside
        return _fast_attention(*wide, scale=scale, mask=mask, **options).astype(q.dtype)
    batch, heads, length, _ = q.shape
    plain_causal = isinstance(mask, str) and all(value is None for value in options.values())
    if not (plain_causal and length == k.shape[2] and q.dtype == mx.float32):
        return _attention(q, k, v, scale=scale, mask=mask, **options)
    grouped = q.reshape(batch, k.shape[1], heads // k.shape[1], length, -1).swapaxes(2, 3)
    output: mx.array = cast(Any, _attend(*map(mx.contiguous, (grouped * scale, k, v))))[0]
    output = output.reshape(*grouped.shape[:-1], -1).swapaxes(2, 3)
    return output.reshape(batch, heads, length, -1)


@contextlib.contextmanager
def own_traces() -> Iterator[None]:
    """MLX keeps compiled traces by stream, and one made without the stand-ins has other bits."""
    if not device.on_cpu():
        yield
        return
    if not hasattr(_per_thread, "stream"):
        mx.default_stream(mx.cpu)  # leaves the first stream to the caller
        _per_thread.stream = mx.new_stream(mx.cpu)
    with mx.stream(_per_thread.stream):
        yield


_STAND_INS: list[tuple[Any, str, Callable[..., mx.array], Callable[..., mx.array]]] = [
    (mx, "sigmoid", _sigmoid, _fast_sigmoid),
    (mx, "tanh", _tanh, _fast_tanh),
    (nn, "gelu_approx", nn.gelu_approx, _fast_gelu),
    (mx.fast, "scaled_dot_product_attention", _attention, _fast_attention),
]
_users, _switching = 0, threading.Lock()


@contextlib.contextmanager
def fast_kernels() -> Iterator[None]:
    """Route models' calls to the stand-ins, until the last of any overlapping users has left."""
    _add_users(1)
    try:
        yield
    finally:
        _add_users(-1)


def _add_users(count: int) -> None:
    global _users
    with _switching:
        _users += count
        for owner, name, stock, stand_in in _STAND_INS:
            wanted = _users and sys.platform == "linux" and device.on_cpu()
            setattr(owner, name, stand_in if wanted else stock)
