"""A part's weights by name, and the form in which the methods work on them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from distq.methods.grid import Rounded

Weights = dict[str, mx.array]
AllSum = Callable[[Iterable[Weights]], Weights]  # adds up terms by name, wherever they were made
Spread = Callable[[Callable[[list[Any]], list[Any]], list[Any]], list[Any]]  # (work, its items)


@dataclass(frozen=True)
class Unpacked:
    """rounded: by layer path. plain: every other parameter by name, in float32."""

    rounded: dict[str, Rounded]
    plain: Weights

    @property
    def affine(self) -> dict[str, Rounded]:
        """The layers whose grids can be tuned."""
        return {path: one for path, one in self.rounded.items() if one.grid.is_affine}

    def expand(self) -> Weights:
        return self.plain | {f"{path}.weight": r.expand() for path, r in self.rounded.items()}

    def through(self, dtype: mx.Dtype) -> "Unpacked":
        """The weights as a checkpoint of this dtype will hold them."""
        return Unpacked(
            {path: r.through(dtype) for path, r in self.rounded.items()},
            {name: to_float32(cast_floats(p, dtype)) for name, p in self.plain.items()},
        )


def in_groups(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def is_float(array: mx.array) -> bool:
    return bool(mx.issubdtype(array.dtype, mx.floating))


def cast_floats(array: mx.array, dtype: mx.Dtype) -> mx.array:
    return array.astype(dtype) if is_float(array) else array


def to_float32(array: mx.array) -> mx.array:
    return cast_floats(array, mx.float32)


def first_not_finite(arrays: Weights) -> str | None:
    """Its name. By the extremes, since a mask of a whole table would take as much memory again."""
    floats = {name: array for name, array in arrays.items() if is_float(array) and array.size}
    sound = {name: mx.isfinite(a.max() * 0 + a.min() * 0) for name, a in floats.items()}
    mx.eval(sound)
    return next((name for name, is_sound in sound.items() if not is_sound), None)
