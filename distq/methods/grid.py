"""The grid that MLX stores: weight = scale · code + bias, per group of columns."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import mlx.core as mx

from distq.methods import floats
from distq.settings import Precision

_SHRINK_STEPS = 8
_LEAST_RANGE = {2: 0.44, 3: 0.6, 4: 0.76, 5: 0.84, 6: 0.92, 8: 0.98}
_LEAST_SCALE = 1e-7  # float16 can still hold it


@dataclass(frozen=True)
class Grid:
    """scales, biases: (rows, groups, 1), to broadcast over `grouped` weights.

    A stack of experts has a further axis in front, here and in `Rounded`.
    In a `mode` of small floats, a code stands for a value, the biases are zero, and nothing moves.
    """

    scales: mx.array
    biases: mx.array
    bits: int
    mode: str = "affine"

    @property
    def is_affine(self) -> bool:
        return self.mode == "affine"

    @property
    def top(self) -> int:
        return int(2**self.bits - 1)

    def positions(self, weight: mx.array) -> mx.array:
        """Where each weight falls, in codes, before rounding."""
        return ((self.grouped(weight) - self.biases) / self.scales).reshape(weight.shape)

    def nearest(self, positions: mx.array) -> mx.array:
        if not self.is_affine:
            return floats.nearest(positions, self.bits)
        return mx.clip(mx.round(positions), 0, self.top)

    def codes_at(self, nearest: mx.array) -> mx.array:
        return nearest.astype(mx.uint8) if self.is_affine else floats.codes_of(nearest, self.bits)

    def expand(self, codes: mx.array) -> mx.array:
        codes = codes if self.is_affine else floats.values_of(codes, self.bits)
        return (self.grouped(codes) * self.scales + self.biases).reshape(codes.shape)

    def grouped(self, matrix: mx.array) -> mx.array:
        return matrix.reshape(*self.scales.shape[:-1], matrix.shape[-1] // self.scales.shape[-2])

    def through(self, dtype: mx.Dtype) -> "Grid":
        """The grid as a checkpoint of this dtype will hold it."""
        if not self.is_affine:
            return self
        return Grid(held_as(self.scales, dtype), held_as(self.biases, dtype), self.bits)

    def settled(self, dtype: mx.Dtype) -> "Grid":
        """As `through`, for codes that are fixed: the bias makes up for the scale's rounding."""
        if not self.is_affine:
            return self
        scales = held_as(self.scales, dtype)
        scales = mx.where(scales == 0, held_as(mx.array(_LEAST_SCALE), dtype), scales)
        biases = self.biases + (self.scales - scales) * (self.top / 2)
        return Grid(scales, held_as(biases, dtype), self.bits)


@dataclass(frozen=True)
class Rounded:
    """A weight on a grid.

    codes: (rows, columns) uint8.
    offsets: (rows, columns) in [-0.5, 0.5], how far from its code each weight wanted to be.
    """

    grid: Grid
    codes: mx.array
    offsets: mx.array

    def expand(self) -> mx.array:
        return self.grid.expand(self.codes.astype(mx.float32))

    def arrays(self) -> dict[str, mx.array]:
        grid = {"scales": self.grid.scales, "biases": self.grid.biases}
        return grid | {"codes": self.codes, "offsets": self.offsets}

    def rows(self, rows: slice | mx.array) -> "Rounded":
        return self.changed(lambda a: a[:, rows] if self.codes.ndim == 3 else a[rows])

    def changed(self, change: Callable[[mx.array], mx.array]) -> "Rounded":
        return Rounded.from_arrays({k: change(a) for k, a in self.arrays().items()}, self.grid)

    def columns(self, span: slice, group_size: int) -> "Rounded":
        groups = slice(span.start // group_size, span.stop // group_size)
        grid = replace(
            self.grid, scales=self.grid.scales[:, groups], biases=self.grid.biases[:, groups]
        )
        return Rounded(grid, self.codes[:, span], self.offsets[:, span])

    def through(self, dtype: mx.Dtype) -> "Rounded":
        return Rounded(self.grid.settled(dtype), self.codes, self.offsets)

    @staticmethod
    def from_arrays(arrays: dict[str, mx.array], like: Grid | Precision) -> "Rounded":
        grid = Grid(arrays["scales"], arrays["biases"], like.bits, like.mode)
        return Rounded(grid, arrays["codes"], arrays["offsets"])

    @staticmethod
    def join(parts: "list[Rounded]", axis: int = 0) -> "Rounded":
        joined = {
            key: mx.concatenate([part.arrays()[key] for part in parts], axis)
            for key in parts[0].arrays()
        }
        return Rounded.from_arrays(joined, parts[0].grid)

    @staticmethod
    def empty(columns: int, precision: Precision) -> "Rounded":
        groups, codes = mx.zeros((0, columns // precision.group_size, 1)), mx.zeros((0, columns))
        grid = Grid(groups, groups, precision.bits, precision.mode)
        return Rounded(grid, codes.astype(mx.uint8), codes.astype(mx.float16))


def held_as(values: mx.array, dtype: mx.Dtype) -> mx.array:
    """The nearest values that a dtype holds, in float32."""
    return values.astype(dtype).astype(mx.float32)


def no_offsets(shape: tuple[int, ...]) -> mx.array:
    """Zeros that take no memory."""
    return mx.broadcast_to(mx.array(0, mx.float16), shape)


def round_positions(grid: Grid, positions: mx.array) -> Rounded:
    codes = grid.nearest(positions)
    offsets = mx.clip(positions - codes, -0.5, 0.5).astype(mx.float16)
    return Rounded(grid, grid.codes_at(codes), offsets)


def stock_range(weight: mx.array, precision: Precision) -> Grid:
    """MLX's own grid. It has a code at zero, which without a search does far better than none."""
    if precision.mode != "affine":
        return _float_grids(weight, precision)[0]
    _, scales, biases = mx.quantize(weight, precision.group_size, precision.bits)
    return Grid(scales[..., None], biases[..., None], precision.bits)


def full_range(weight: mx.array, precision: Precision) -> Grid:
    """The grid from each group's least weight to its greatest."""
    return _spanning(*_extremes(weight, precision), precision.bits)


def search_range(weight: mx.array, importance: mx.array, precision: Precision) -> Grid:
    """Per group, the shrunken range with the least error. importance: by column.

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
    mx.eval(low, high)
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


def group_sums(grouped: mx.array) -> mx.array:
    """Over the last axis, which stays. On a CPU a matmul is several times quicker than `sum`."""
    size = grouped.shape[-1]
    return (grouped.reshape(-1, size) @ mx.ones((size, 1))).reshape(*grouped.shape[:-1], 1)


@functools.partial(mx.compile, shapeless=True)
def _squared_misses(positions: mx.array, top: mx.array) -> mx.array:
    """One pass. `round` and `clip` are spelled in ways that a CPU's compiler vectorises."""
    clipped = 0.5 * (mx.abs(positions) - mx.abs(positions - top) + top)
    return mx.square(positions - (clipped + 0.5).astype(mx.int32).astype(mx.float32))


def _extremes(weight: mx.array, precision: Precision) -> tuple[mx.array, mx.array]:
    groups = mx.unflatten(weight, -1, (-1, precision.group_size))
    return groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)


def _spanning(low: mx.array, high: mx.array, bits: int) -> Grid:
    return Grid(mx.maximum((high - low) / (2**bits - 1), _LEAST_SCALE), low, bits)
