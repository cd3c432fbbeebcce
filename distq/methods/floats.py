"""MLX's modes of small floats: weight = scale · value of the code, with a scale of 8 bits.

mxfp4 and nvfp4 have codes of type E2M1, and mxfp8 of type E4M3. An mx scale is a power of two, and
that of nvfp4 is an E4M3 itself. There is no bias.
"""

import math

import mlx.core as mx
import numpy as np

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_GREATEST = {4: 6.0, 8: 448.0}
_LEAST_NORMAL, _RARE = 2**-6, 0.002  # below the first, an E4M3 has fewer digits
_E4M3_CODES = (1, 126)  # the least above zero, and the greatest that is finite


def nearest(values: mx.array, bits: int) -> mx.array:
    """The nearest that a code can stand for."""
    values = mx.clip(values, -_GREATEST[bits], _GREATEST[bits])
    if bits == 8:
        return mx.from_fp8(mx.to_fp8(values), mx.float32)
    size = mx.abs(values)
    step = mx.where(size < 2, 0.5, mx.where(size < 4, 1.0, 2.0))
    return mx.round(values / step) * step


def codes_of(values: mx.array, bits: int) -> mx.array:
    """values: as `nearest` gives them."""
    if bits == 8:
        return mx.to_fp8(values)
    size = mx.abs(values)
    return (mx.minimum(mx.minimum(2 * size, size + 2), size / 2 + 4) + 8 * (values < 0)).astype(
        mx.uint8
    )


def values_of(codes: mx.array, bits: int) -> mx.array:
    if bits == 8:
        return mx.from_fp8(codes.astype(mx.uint8), mx.float32)
    return mx.array([*_E2M1, *(-value for value in _E2M1)], mx.float32)[codes.astype(mx.uint8)]


def scales_to_try(largest: mx.array, bits: int, mode: str) -> list[mx.array]:
    """For groups with these largest sizes. The first changes nothing that is in an mx mode."""
    wanted = largest / _GREATEST[bits]
    if mode == "nvfp4":
        near = mx.to_fp8(mx.minimum(wanted, _GREATEST[8])).astype(mx.int32)
        codes = (mx.clip(near + step, *_E4M3_CODES) for step in (0, 1, -1, -2, 2, 3, 4, 5))
        return [read_scales(code.astype(mx.uint8), mode) for code in codes]
    # By its bits, since a logarithm may be off in the last place.
    above = ((wanted.view(mx.uint32) + (2**23 - 1)) >> 23).astype(mx.int32)
    return [read_scales(mx.clip(above - less, 1, 254).astype(mx.uint8), mode) for less in (0, 1)]


def lift(scales: list[mx.array], producer: mx.array | None, most: float) -> float:
    """A power of two for a weight, so that its groups' scales in nvfp4 keep all their digits.

    Its inputs are divided by as much, in the layer before. producer: that one's scales, if it is
    rounded already, which must keep their digits too.
    """
    low = min(float(np.quantile(one, _RARE)) for one in scales)
    high = max(float(one.max()) for one in scales)
    factor = min(most, _GREATEST[8] / 2 / max(high, 1e-30))
    if producer is not None:  # just enough, since the producer pays for it
        factor = min(factor, 2 * _LEAST_NORMAL / max(low, 1e-30))
        factor = min(factor, float(np.quantile(producer, _RARE)) / _LEAST_NORMAL)
    return float(2 ** max(0, math.floor(math.log2(max(factor, 1)))))


def wanted_scales(weight: mx.array, group_size: int) -> mx.array:
    """Of 4-bit codes, before any rounding: (rows, groups)."""
    return mx.unflatten(mx.abs(weight), -1, (-1, group_size)).max(-1) / _GREATEST[4]


def stored_scales(scales: mx.array, mode: str) -> mx.array:
    return mx.to_fp8(scales) if mode == "nvfp4" else (scales.view(mx.uint32) >> 23).astype(mx.uint8)


def read_scales(stored: mx.array, mode: str) -> mx.array:
    if mode == "nvfp4":
        return mx.from_fp8(stored, mx.float32)
    return (stored.astype(mx.uint32) << 23).view(mx.float32)
