"""Part of a model on its way to the checkpoint."""

from dataclasses import dataclass, replace

import mlx.core as mx

from distq.methods.grid import Rounded

Weights = dict[str, mx.array]


@dataclass(frozen=True)
class Draft:
    """rounded: by layer path. plain: every other parameter by name, in float32."""

    rounded: dict[str, Rounded]
    plain: Weights

    def expand(self) -> Weights:
        return self.plain | {f"{path}.weight": r.expand() for path, r in self.rounded.items()}

    def through(self, dtype: mx.Dtype) -> "Draft":
        """The draft as a checkpoint of this dtype will hold it."""
        return Draft(
            {path: r.through(dtype) for path, r in self.rounded.items()},
            {name: to_float32(cast_floats(p, dtype)) for name, p in self.plain.items()},
        )

    def dithered(self, dtype: mx.Dtype) -> "Draft":
        """As `through`, but right on average: plain rounding would undo a small tuned change."""

        def on_grid(r: Rounded) -> Rounded:
            scales, biases = (_dither(a, dtype) for a in (r.grid.scales, r.grid.biases))
            return replace(r, grid=replace(r.grid, scales=scales, biases=biases))

        rounded = {path: on_grid(r) for path, r in self.rounded.items()}
        plain = {name: _dither(p, dtype) if p.ndim == 1 else p for name, p in self.plain.items()}
        return Draft(rounded, plain).through(dtype)


def _dither(values: mx.array, dtype: mx.Dtype) -> mx.array:
    """Adds up to half a step of the dtype, so a value that it holds exactly stays."""
    if values.dtype != mx.float32 or dtype == mx.float32:
        return values
    # Just below a power of two the step is half as large, and that one is the safe one.
    binade = ((values * 0.999).view(mx.uint32) & 0x7F800000).view(mx.float32)
    noise = mx.random.uniform(-0.49, 0.49, values.shape, key=mx.random.key(0))
    return values + noise * binade * mx.finfo(dtype).eps


def cast_floats(array: mx.array, dtype: mx.Dtype) -> mx.array:
    return array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) else array


def to_float32(array: mx.array) -> mx.array:
    return cast_floats(array, mx.float32)
