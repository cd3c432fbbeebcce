"""How quick this machine is at the three kinds of work that a job consists of."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.backend import device


@dataclass(frozen=True)
class Speed:
    """Per second: FLOP of float32 matmul, and elements of one pass in MLX and in NumPy."""

    matmul: float
    elementwise: float
    host: float


@functools.cache
def measure(seconds: float) -> Speed:
    """The best of many short trials: a mean would follow whatever else runs in that moment."""
    width = 384 if device.on_cpu() else 4096
    square, plain = mx.ones((width, width)), np.ones(2**21, np.float32)
    long = mx.ones(2**21 if device.on_cpu() else 2**26)
    return Speed(
        2 * width**3 * _per_second(lambda: mx.eval(square @ square), 0.7 * seconds),
        long.size * _per_second(lambda: mx.eval(long * 2), 0.2 * seconds),
        plain.size * _per_second(lambda: plain * 2, 0.1 * seconds),
    )


def _per_second(work: Callable[[], object], seconds: float) -> float:
    work()
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1 / min(times)
