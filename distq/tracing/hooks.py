"""Route a module's methods through ours. It stays in place, as `.layers` may be a copy."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from distq.sources import exceptions


def intercept(module: nn.Module, method: str, handler: Callable[..., Any], key: object) -> None:
    original = getattr(module, method)

    def intercepted(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return handler(key, original, *args, **kwargs)

    _extend(module, {method: intercepted})


def watch_weight(module: nn.Module, on_read: Callable[[], None]) -> None:
    def weight(self: nn.Module) -> Any:
        on_read()
        return self["weight"]

    _extend(module, {"weight": property(weight)})


def slot(model: nn.Module, name: str) -> tuple[Any, str | int]:
    """The container and key that hold a parameter."""
    owner: Any = model
    *parents, last = name.split(".")
    for step in parents:
        owner = owner[int(step) if isinstance(owner, list) else step]
    return owner, int(last) if isinstance(owner, list) else last


@contextlib.contextmanager
def without_metal_kernels() -> Iterator[None]:
    """Those have no gradient. Told that there is no GPU, a model uses plain operations instead.

    They still run on the GPU. Training mode does as much for most models, but not for all, and
    also switches on dropout and routing noise.
    """
    real = mx.default_device, mx.metal.is_available
    mx.default_device, mx.metal.is_available = lambda: mx.Device(mx.cpu), lambda: False
    try:
        yield
    finally:
        mx.default_device, mx.metal.is_available = real


@contextlib.contextmanager
def with_constant_choices() -> Iterator[None]:
    """MLX refuses a gradient that reaches an index, which models that nobody trains let happen."""
    real = {name: getattr(mx, name) for name in ("argpartition", "argsort", "argmax")}
    try:
        for name, choose in real.items():
            setattr(mx, name, lambda a, *r, f=choose, **k: f(mx.stop_gradient(a), *r, **k))
        yield
    finally:
        for name, choose in real.items():
            setattr(mx, name, choose)


@contextlib.contextmanager
def with_gradients_through_roundings() -> Iterator[None]:
    """Where a model rounds its activations, their gradient passes straight through."""

    def straight(rounding: Callable[..., mx.array], x: mx.array, *rest: Any, **kw: Any) -> mx.array:
        constant = mx.stop_gradient(x)
        return rounding(constant, *rest, **kw) + (x - constant)

    with contextlib.ExitStack() as restore:
        for module, name in exceptions.ROUNDINGS:
            if rounding := getattr(owner := sys.modules.get(module), name, None):
                restore.callback(setattr, owner, name, rounding)
                setattr(owner, name, functools.partial(straight, rounding))
        yield


@contextlib.contextmanager
def with_plain_attention_for_sinks() -> Iterator[None]:
    """Metal's fused gradient raises if there are attention sinks, as in gpt-oss."""
    fused = mx.fast.scaled_dot_product_attention

    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        sinks = options.pop("sinks", None)
        return (
            fused(q, k, v, **options) if sinks is None else _with_sinks(q, k, v, sinks, **options)
        )

    mx.fast.scaled_dot_product_attention = attention
    try:
        yield
    finally:
        mx.fast.scaled_dot_product_attention = fused


def _with_sinks(
    q: mx.array, k: mx.array, v: mx.array, sinks: mx.array, scale: float, mask: Any = None
) -> mx.array:
    """A sink is one more score for each head, whose share of the attention goes nowhere."""
    k, v = (mx.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = (q @ k.swapaxes(-1, -2)).astype(mx.float32) * scale
    if isinstance(mask, str):
        mask = mx.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], dtype=mx.bool_)
    if mask is not None:
        scores = mx.where(mask, scores, -mx.inf) if mask.dtype == mx.bool_ else scores + mask
    sinks = mx.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    shares = mx.softmax(mx.concatenate([scores, sinks], axis=-1), axis=-1)
    return shares[..., :-1].astype(v.dtype) @ v


def _extend(module: nn.Module, members: dict[str, Any]) -> None:
    module.__class__ = type(type(module).__name__, (type(module),), members)
