"""The grid that MLX stores: weight = scale · code + bias, per group of columns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx

from distq.methods import floats
from distq.settings import Precision

LEAST_SCALE = 1e-7  # float16 can still hold it


@dataclass(frozen=True)
class Grid:
    """scales, biases: (rows, groups, 1), to broadcast over `grouped` weights.

    A stack of experts has a further axis in front, here and in `Rounded`.
    In a `mode` of small floats, a code stands for a value, the biases are zero, and none is tuned.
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
            stored = floats.stored_scales(self.scales, self.mode)
            return replace(self, scales=floats.read_scales(mx.maximum(stored, 1), self.mode))
        return Grid(held_as(self.scales, dtype), held_as(self.biases, dtype), self.bits)

    def settled(self, dtype: mx.Dtype) -> "Grid":
        """As `through`, for codes that are fixed: the bias makes up for the scale's rounding."""
        if not self.is_affine:
            return self.through(dtype)
        scales = held_as(self.scales, dtype)
        scales = mx.where(scales == 0, held_as(mx.array(LEAST_SCALE), dtype), scales)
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
            self.grid,
            scales=self.grid.scales[..., groups, :],
            biases=self.grid.biases[..., groups, :],
        )
        return Rounded(grid, self.codes[..., span], self.offsets[..., span])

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


def nearest_codes(positions: mx.array, top: mx.array) -> mx.array:
    """For fused functions: `round` and `clip`, in ways that a CPU's compiler vectorises."""
    clipped = 0.5 * (mx.abs(positions) - mx.abs(positions - top) + top)
    return (clipped + 0.5).astype(mx.int32).astype(mx.float32)


def no_offsets(shape: tuple[int, ...]) -> mx.array:
    """Zeros that take no memory."""
    return mx.broadcast_to(mx.array(0, mx.float16), shape)


def round_positions(grid: Grid, positions: mx.array) -> Rounded:
    codes = grid.nearest(positions)
    offsets = mx.clip(positions - codes, -0.5, 0.5).astype(mx.float16)
    return Rounded(grid, grid.codes_at(codes), offsets)


def group_sums(grouped: mx.array) -> mx.array:
    """Over the last axis, which stays. On a CPU a matmul is several times quicker than `sum`."""
    size = grouped.shape[-1]
    return (grouped.reshape(-1, size) @ mx.ones((size, 1))).reshape(*grouped.shape[:-1], 1)
