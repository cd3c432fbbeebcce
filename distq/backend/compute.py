"""The dtype of passes through a model, and the arithmetic that a CPU does best another way."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from distq.backend import device

_ELEMENTS_IN_A_CACHE = 2**17


def dtype_for(checkpoint: str, on_cpu: bool) -> str:
    """16 bits on a GPU, unless the checkpoint has 32. `DISTQ_NARROW_PASSES=1` does so on a CPU.

    Those are bfloat16 even for a float16 checkpoint: it has float32's range, so no activation
    overflows and no gradient needs scaling.
    """
    is_narrow = not on_cpu or os.environ.get("DISTQ_NARROW_PASSES") == "1"
    return "bfloat16" if is_narrow and checkpoint != "float32" else "float32"


def product(left: mx.array, right: mx.array, multiply: Callable[..., Any] = mx.matmul) -> mx.array:
    """Summed in float32, as a GPU sums it. A CPU's BLAS takes only float32."""
    dtype = mx.result_type(left, right)
    if device.has_only_a_cpu():
        left, right = left.astype(mx.float32), right.astype(mx.float32)
    result: mx.array = multiply(left, right).astype(dtype)
    return result


def by_rows(function: Callable[..., Sequence[Any]], *arrays: mx.array) -> list[mx.array]:
    """function(library, *arrays), which treats each row by itself, in MLX or in NumPy.

    On a CPU, NumPy's exp is far quicker, and more so on a few rows that stay in the cache.
    """
    if not device.on_cpu():
        return list(function(mx, *arrays))
    views = [np.asarray(array) for array in arrays]
    step = max(1, _ELEMENTS_IN_A_CACHE // views[0].shape[-1])
    with np.errstate(all="ignore"):
        parts = [
            function(np, *(view[start : start + step] for view in views))
            for start in range(0, len(views[0]), step)
        ]
    return [mx.array(np.concatenate(results)) for results in zip(*parts, strict=True)]


def log_softmax(library: Any, logits: Any) -> Any:
    """For `by_rows`. logits: (tokens, vocabulary)."""
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - library.log(library.exp(shifted).sum(-1, keepdims=True))


def detached(array: mx.array) -> mx.array:
    """A copy that belongs to no graph, so that what made it can be freed under a gradient."""
    mx.eval(array)
    return mx.from_dlpack(array, copy=True)
