"""MLX's affine format: how a layer is packed, expanded and counted.

A layer at `path` is stored as `path.weight`, the codes as a little-endian bit stream in uint32,
with `path.scales` and `path.biases`, one of each for a group. Expanding is lazy.
"""

import math

import mlx.core as mx

from distq.backend import device
from distq.methods.grid import Grid, Rounded, no_offsets
from distq.methods.weights import Weights, to_float32
from distq.settings import Precision

LEAVES = ("weight", "scales", "biases")


def layer_bytes(weights: int, precision: Precision | None, dtype: str) -> int:
    float_bytes = 4 if dtype == "float32" else 2
    if precision is None:
        return weights * float_bytes
    return weights * precision.bits // 8 + weights // precision.group_size * 2 * float_bytes


def precision_of(stored: Weights, path: str, width: int) -> Precision:
    packed, scales = stored[f"{path}.weight"], stored[f"{path}.scales"]
    return Precision(packed.shape[-1] * 32 // width, width // scales.shape[-1])


def pack_codes(codes: mx.array, bits: int) -> mx.array:
    """(..., columns) uint8 to (..., columns · bits / 32) uint32."""
    run = math.lcm(bits, 8)
    apart = mx.contiguous(mx.moveaxis(mx.unflatten(codes, -1, (-1, run // bits)), -1, 0))
    octets = [mx.array(0, mx.uint8)] * (run // 8)
    for number, start in enumerate(range(0, run, bits)):
        octet, shift = divmod(start, 8)
        octets[octet] = octets[octet] | apart[number] << shift
        if shift + bits > 8:
            octets[octet + 1] = apart[number] >> (8 - shift)
    return mx.stack(octets, axis=-1).flatten(-2).view(mx.uint32)


def unpack_codes(packed: mx.array, bits: int) -> mx.array:
    """(..., columns · bits / 32) uint32 to (..., columns) uint8."""
    run = math.lcm(bits, 8)
    # The leading axes stay: a whole stack of experts overflows one of MLX's 32-bit dimensions.
    octets = mx.contiguous(
        mx.moveaxis(mx.unflatten(packed.view(mx.uint8), -1, (-1, run // 8)), -1, 0)
    )
    codes = []
    for start in range(0, run, bits):
        octet, shift = divmod(start, 8)
        code = octets[octet] >> shift
        if shift + bits > 8:
            code |= octets[octet + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return mx.stack(codes, axis=-1).flatten(-2)


def unpack_layer(packed: mx.array, scales: mx.array, biases: mx.array, bits: int) -> Rounded:
    codes = unpack_codes(packed, bits)
    grid = Grid(to_float32(scales)[..., None], to_float32(biases)[..., None], bits)
    return Rounded(grid, codes, no_offsets(codes.shape))


def rows_of(
    stored: Weights, path: str, width: int, index: mx.array | int | slice | None
) -> mx.array:
    """A layer's weight in float32, packed or not, or what `index` picks along its first axis."""

    def picked(leaf: str) -> mx.array:
        array = stored[f"{path}.{leaf}"]
        return to_float32(array if index is None else array[index])

    if f"{path}.scales" not in stored:
        return picked("weight")
    precision = precision_of(stored, path, width)
    packed, scales, biases = map(picked, LEAVES)
    if not device.on_cpu():
        return mx.dequantize(packed, scales, biases, precision.group_size, precision.bits)
    # On a CPU, MLX's own way takes up to four bytes for every bit.
    codes = unpack_codes(packed, precision.bits).reshape(*scales.shape, precision.group_size)
    return (codes * scales[..., None] + biases[..., None]).flatten(-2)
