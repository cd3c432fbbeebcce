"""Clipping: shrink each group's range, so that most weights are rounded more finely.

As in AWQ (arXiv:2306.00978), by a search for the least Σ importance · (rounding error)².
Shapes: weight (rows, inputs), or a stack of those; importance (inputs,).
"""

import functools
from dataclasses import replace
from typing import cast

import mlx.core as mx
import numpy as np

from distq.methods import floats
from distq.methods.grid import LEAST_SCALE, Grid, group_sums, held_as, nearest_codes
from distq.settings import Precision

_SHRINK_STEPS = 8
_GROUPS_AT_ONCE = 2**12
_LEAST_RANGE = {2: 0.44, 3: 0.6, 4: 0.76, 5: 0.84, 6: 0.92, 8: 0.98}


def stock_range(weight: mx.array, precision: Precision) -> Grid:
    """MLX's own grid. It has a code at zero, which without a search does far better than none."""
    if precision.mode != "affine":
        return _float_grids(weight, precision)[0]
    _, scales, biases = mx.quantize(weight, precision.group_size, precision.bits)
    return Grid(scales[..., None], biases[..., None], precision.bits)


def full_range(weight: mx.array, precision: Precision) -> Grid:
    """The grid from each group's least weight to its greatest."""
    return _spanning(*_extremes(weight, precision), precision.bits)


def symmetric_range(weight: mx.array, precision: Precision, dtype: mx.Dtype) -> Grid:
    """Find again the grid of a weight that is scale · integer, with each scale a `dtype`.

    A group's least weight but zero is nearly always one step. Only the others need a search.
    """
    groups, half = mx.unflatten(weight, -1, (-1, precision.group_size)), 2 ** (precision.bits - 1)

    def misses(groups: mx.array, scales: mx.array) -> mx.array:
        found = mx.clip(mx.round(groups / scales), -half, half - 1) * scales
        return mx.abs(held_as(found, dtype) - groups).max(-1, keepdims=True)

    sizes = mx.abs(groups)
    scales = mx.where(sizes > 0, sizes, mx.inf).min(-1, keepdims=True)
    scales = mx.where(mx.isinf(scales), 1, scales)
    if len(places := mx.array(np.flatnonzero(np.asarray(misses(groups, scales) > 0)))):
        eps, steps = (
            float(mx.finfo(dtype).eps),
            [s * k for k in range(1, half + 1) for s in (1, -1)],
        )
        factors = mx.array([(1 + ulps * eps) / k for k in steps for ulps in (0, -0.5, 0.5, -1, 1)])
        flat, rest = scales.reshape(-1, 1), groups.reshape(-1, precision.group_size)
        for start in range(0, len(places), _GROUPS_AT_ONCE):
            some = places[start : start + _GROUPS_AT_ONCE]
            tried = held_as(flat[some] * factors, dtype)
            best = misses(rest[some][:, None], tried[..., None]).argmin(1)
            flat[some] = mx.take_along_axis(tried, best, 1)
            mx.eval(flat)
        scales = flat.reshape(scales.shape)
    return Grid(scales, -half * scales, precision.bits)


def search_range(weight: mx.array, importance: mx.array, precision: Precision) -> Grid:
    """Per group, the shrunken range with the least error.

    The full range is the first candidate. Both ends move in together, then each alone.
    """
    if precision.mode != "affine":
        return _search_floats(weight, importance, precision)
    low, high = _extremes(weight, precision)
    step = (high - low) * (1 - _LEAST_RANGE[precision.bits]) / (2 * _SHRINK_STEPS)
    least = group_errors(weight, importance, full_range(weight, precision))

    def consider(new_low: mx.array, new_high: mx.array) -> None:
        nonlocal low, high, least
        # In turn, or MLX would hold every candidate's temporaries at once.
        waiting = cast(mx.array, mx.depends(weight, least))
        errors = group_errors(waiting, importance, _spanning(new_low, new_high, precision.bits))
        better = errors < least
        low, high = mx.where(better, new_low, low), mx.where(better, new_high, high)
        least = mx.minimum(errors, least)

    full_low, full_high = low, high
    for steps in range(1, _SHRINK_STEPS + 1):
        consider(full_low + steps * step, full_high - steps * step)
    for steps in (2, -2, 1, -1):
        consider(low + steps * step, high)
        consider(low, high - steps * step)
    return _spanning(low, high, precision.bits)


def _search_floats(weight: mx.array, importance: mx.array, precision: Precision) -> Grid:
    best, *others = _float_grids(weight, precision)
    least = group_errors(weight, importance, best)
    for grid in others:
        errors = group_errors(cast(mx.array, mx.depends(weight, least)), importance, grid)
        best = replace(best, scales=mx.where(errors < least, grid.scales, best.scales))
        least = mx.minimum(errors, least)
    mx.eval(best.scales)
    return best


def _float_grids(weight: mx.array, precision: Precision) -> list[Grid]:
    largest, bits, mode = _extremes(mx.abs(weight), precision)[1], precision.bits, precision.mode
    zeros = mx.zeros_like(largest)
    return [Grid(scales, zeros, bits, mode) for scales in floats.scales_to_try(largest, bits, mode)]


def group_errors(weight: mx.array, importance: mx.array, grid: Grid) -> mx.array:
    """Σ importance · (rounding error)² over each group: (rows, groups, 1)."""
    positions = grid.positions(weight)
    if grid.is_affine:
        misses = _squared_misses(positions, mx.array(grid.top, mx.float32))
    else:
        misses = mx.square(positions - grid.nearest(positions))
    return group_sums(grid.grouped(misses * importance)) * mx.square(grid.scales)


@functools.partial(mx.compile, shapeless=True)
def _squared_misses(positions: mx.array, top: mx.array) -> mx.array:
    return mx.square(positions - nearest_codes(positions, top))


def _extremes(weight: mx.array, precision: Precision) -> tuple[mx.array, mx.array]:
    groups = mx.unflatten(weight, -1, (-1, precision.group_size))
    return groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)


def _spanning(low: mx.array, high: mx.array, bits: int) -> Grid:
    return Grid(mx.maximum((high - low) / (2**bits - 1), LEAST_SCALE), low, bits)
