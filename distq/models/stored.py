"""Float32 weights from the arrays of a checkpoint, packed or not. All of it is lazy."""

import mlx.core as mx

from distq.backend.unpacking import dequantize
from distq.methods.draft import Weights, to_float32
from distq.settings import Precision


def precision_of(stored: Weights, path: str, width: int) -> Precision:
    packed, scales = stored[f"{path}.weight"], stored[f"{path}.scales"]
    return Precision(packed.shape[-1] * 32 // width, width // scales.shape[-1])


def rows_of(stored: Weights, path: str, width: int, index: mx.array | int | None) -> mx.array:
    """A layer's weight, or only what `index` picks along its first axis."""

    def picked(key: str) -> mx.array:
        array = stored[f"{path}.{key}"]
        return to_float32(array if index is None else array[index])

    if f"{path}.scales" not in stored:
        return picked("weight")
    precision = precision_of(stored, path, width)
    packed, scales, biases = map(picked, ("weight", "scales", "biases"))
    return dequantize(packed, scales, biases, precision.group_size, precision.bits)
