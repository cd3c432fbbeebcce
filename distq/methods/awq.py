"""AWQ: scale up the input channels that matter, so that the grid resolves them finely.

By arXiv:2306.00978, W X = (W · s)(X / s) with s = magnitude^α, and the layer that produces
X absorbs the 1 / s. The search also tries dividing the magnitude by the column's own size:
at α = 1/2 that is the optimum if rounding errors are uniform. It goes from coarse to fine.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from distq.methods.clipping import group_errors
from distq.methods.grid import Grid
from distq.methods.weights import Spread
from distq.settings import Precision

_COARSE_EXPONENTS, _FINE_STEPS = (0.2, 0.5), (-0.1, 0.1, 0.2, 0.3)
_SAMPLED_ROWS = 48
_GREATEST_SCALE = 16.0
# GPTQ does most of what the scales would. Smaller promises did not hold on SmolLM2's held-out text.
MARGIN_WITH_GPTQ = 0.1
_DELICATE_CODES = 0.2  # from 5 bits in bfloat16, and at 8 bits in float16


def needs_powers_of_two(absorber: Grid, dtype: mx.Dtype) -> bool:
    """Whether rounding this grid to the dtype once more would move its ends by much of a code."""
    return bool(absorber.top * mx.finfo(dtype).eps > _DELICATE_CODES)


def search_scales(
    weights: Sequence[tuple[mx.array, Precision]],
    importance: mx.array,
    channels: mx.array,
    grid_for: Callable[[mx.array, mx.array, Precision], Grid],
    margin: float,
    spread: Spread,
    powers_of_two: bool = False,
) -> mx.array:
    """The best scales, (inputs,), for linears that share their input. weights: (rows, inputs).

    importance: (inputs,), the cost of a unit of squared error in each column.
    channels: (inputs,), the producer's channel behind each input; equal ones share a scale.
    margin: the share of the error that scales must promise to save, or the identity stays.
    powers_of_two: allow only those, which change no digit of what absorbs them.
    """

    def pooled(values: mx.array | int) -> mx.array:
        # In NumPy, because a GPU adds in any order, and ranks must agree to the bit.
        sums = np.bincount(np.asarray(channels), np.asarray(values))
        return mx.array(sums.astype(np.float32))[channels]

    # Errors count relative to each row, or a linear with large weights would decide for all.
    squares = [mx.square(weight) for weight, _ in weights]
    column_power = pooled(sum((s / (s.sum(1, keepdims=True) + 1e-30)).sum(0) for s in squares))
    del squares
    power = pooled(importance)
    relative = power / (column_power + 1e-3 * column_power.mean() + 1e-30)
    levels = [mx.log(p + 1e-30) / 2 for p in (power, relative)]
    samples = [(w[:: max(1, len(w) // _SAMPLED_ROWS)], precision) for w, precision in weights]

    def scales_of(family: int, exponent: float) -> mx.array:
        scales = mx.exp(exponent * (levels[family] - levels[family].mean()))
        scales = mx.clip(scales, 1 / _GREATEST_SCALE, _GREATEST_SCALE)
        # In NumPy, because a GPU's power function need not be exact.
        return mx.array(np.exp2(np.rint(np.log2(np.asarray(scales))))) if powers_of_two else scales

    def as_one_stack(options: list[tuple[int, float]]) -> list[float]:
        scales, means = mx.stack([scales_of(*option) for option in options])[:, None], mx.array(0.0)
        for sample, precision in samples:
            scaled, cost = sample * scales, importance / mx.square(scales)
            errors = group_errors(scaled, cost, grid_for(scaled, cost, precision)).sum(-2)
            means = means + mx.log(errors + 1e-30).mean((1, 2)) / len(samples)
        return list(np.asarray(means).tolist())

    def log_errors(options: list[tuple[int, float]]) -> dict[tuple[int, float], float]:
        return dict(zip(options, spread(as_one_stack, options), strict=True))

    identity = (0, 0.0)
    found = log_errors([identity, *itertools.product((0, 1), _COARSE_EXPONENTS)])
    unscaled = found.pop(identity)
    family, exponent = min(found, key=found.__getitem__)
    if not margin or found[family, exponent] < unscaled + math.log1p(-margin / 2):
        found |= log_errors([(family, exponent + step) for step in _FINE_STEPS])
    best = min(found, key=found.__getitem__)
    return scales_of(*(best if found[best] < unscaled + math.log1p(-margin) else identity))
