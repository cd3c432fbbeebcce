"""How quick this machine is at the kinds of work that a job consists of."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.backend import device

_CHAIN, _LEAST_TRIALS, _TRIALS_A_SECOND = 100, 5, 40


@dataclass(frozen=True)
class Speed:
    """Per second: FLOP of float32 matmul, and elements of one pass in MLX and in NumPy.

    launches: of small kernels, each of which needs the one before. waits: round trips to a device.
    """

    matmul: float
    elementwise: float
    host: float
    launches: float
    waits: float
    on_cpu: bool

    @property
    def typical(self) -> "Speed":
        """Fixed rates for this kind of device, for choices that must not follow noise."""
        return TYPICAL_CORE if self.on_cpu else TYPICAL_MAC


TYPICAL_CORE = Speed(9e10, 2e9, 2e9, 2e5, 2e4, True)
TYPICAL_MAC = Speed(1e13, 5e10, 5e9, 1e5, 4e3, False)  # assumed, not measured


@functools.cache
def measure(seconds: float, cpu_width: int = 384) -> Speed:
    """The best of many short trials: a mean would follow whatever else runs in that moment."""
    width = cpu_width if device.on_cpu() else 4096
    square, plain = mx.ones((width, width)), np.ones(2**21, np.float32)
    long, short = mx.ones(2**21 if device.on_cpu() else 2**26), mx.ones(256)
    rate = functools.partial(_per_second, most_trials=_TRIALS_A_SECOND * seconds)
    return Speed(
        2 * width**3 * rate(lambda: mx.eval(square @ square), 0.7 * seconds),
        long.size * rate(lambda: mx.eval(long * 2), 0.15 * seconds),
        plain.size * rate(lambda: plain * 2, 0.05 * seconds),
        _CHAIN * rate(lambda: mx.eval(sum([short] * _CHAIN)), 0.05 * seconds),
        rate(lambda: mx.eval(short * 2), 0.05 * seconds),
        device.on_cpu(),
    )


def _per_second(work: Callable[[], object], seconds: float, most_trials: float) -> float:
    work()
    times: list[float] = []
    while len(times) < _LEAST_TRIALS or (sum(times) < seconds and len(times) < most_trials):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1 / min(times)
