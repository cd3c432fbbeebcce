"""Where the inverse of an AWQ scale might go. `wiring` tries each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from distq.methods.weights import Unpacked, Weights
from distq.tracing.call import Trace

_HEAD_SIZES = (64, 128, 256, 32, 80, 96, 16, 8)


@dataclass(frozen=True)
class Fold:
    """A norm or linear whose output channels can be divided by an AWQ scale.

    channels: (inputs,), the producer's channel behind each input of the consumers.
    offset: 1 for a norm that multiplies by (1 + w), otherwise 0.
    """

    producer: str
    channels: np.ndarray
    offset: float = 0.0

    def apply(self, unpacked: Unpacked, scales: mx.array) -> Unpacked:
        """Divide the producer's output by `scales`, whether or not it is rounded already."""
        rounded, plain = dict(unpacked.rounded), dict(unpacked.plain)
        weight, bias = f"{self.producer}.weight", f"{self.producer}.bias"
        produced = rounded[self.producer].codes if self.producer in rounded else plain[weight]
        divisors = mx.ones(produced.shape[0])
        divisors[mx.array(self.channels)] = scales
        if self.producer in rounded:
            grid, by_row = rounded[self.producer].grid, divisors[:, None, None]
            grid = replace(grid, scales=grid.scales / by_row, biases=grid.biases / by_row)
            rounded[self.producer] = replace(rounded[self.producer], grid=grid)
        else:
            plain[weight] = ((produced.T + self.offset) / divisors - self.offset).T
        if bias in plain:
            plain[bias] = plain[bias] / divisors
        return Unpacked(rounded, plain)

    def realise(self, weights: Weights, dtype: mx.Dtype, scales: mx.array) -> mx.array:
        """The scales that a norm absorbs once its weight has been rounded to `dtype`."""
        weight = weights[f"{self.producer}.weight"]
        if weight.ndim > 1:
            return scales
        gain = weight[mx.array(self.channels)] + self.offset
        stored = (gain / scales - self.offset).astype(dtype).astype(mx.float32) + self.offset
        return mx.where(gain * stored > 0, gain / stored, scales)


def possible_folds(weights: Weights, trace: Trace, consumer: str) -> Iterator[Fold]:
    width = weights[f"{consumer}.weight"].shape[1]
    columns = np.arange(width)
    for name, weight in weights.items():
        if weight.shape == (width,) and name.endswith(".weight"):
            yield Fold(name.removesuffix(".weight"), columns)
            yield Fold(name.removesuffix(".weight"), columns, offset=1.0)
    order = list(trace.inputs)
    for producer in reversed(order[: order.index(consumer)]):
        if f"{producer}.weight" in weights:
            for channels in _layouts(weights[f"{producer}.weight"].shape[0], width):
                yield Fold(producer, channels)


def _layouts(rows: int, width: int) -> Iterator[np.ndarray]:
    """Ways in which a linear's rows may reach `width` inputs: whole, fused, or shared by heads."""
    columns = np.arange(width)
    if rows % width == 0:
        yield from (columns + start for start in reversed(range(0, rows, width)))
    for size in (size for size in _HEAD_SIZES if width % size == 0):
        head, within = columns // size, columns % size
        if rows == 3 * width:  # query, key and value side by side for each head
            yield (3 * head + 2) * size + within
        # Values that several heads share: alone, or after the queries and keys.
        values = rows if rows < width else (rows - width) // 2
        if 0 < values < width and values % size == 0 and width % values == 0:
            yield rows - values + head // (width // values) * size + within
