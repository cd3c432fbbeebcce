"""MLX's formats: how a layer is packed, expanded and counted.

A layer at `path` is stored as `path.weight`, the codes as a little-endian bit stream in uint32,
with `path.scales` and `path.biases`, one of each for a group. Small floats have scales of a byte,
and no biases. Expanding is lazy.
"""

import math
from dataclasses import replace

import mlx.core as mx

from distq.backend import device
from distq.methods import floats
from distq.methods.grid import Grid, Rounded, no_offsets
from distq.methods.weights import Weights, to_float32
from distq.settings import Precision
from distq.settings.quantize import FLOAT_MODES

LEAVES = ("weight", "scales", "biases")


def layer_bytes(weights: int, precision: Precision | None, dtype: str) -> int:
    float_bytes = 4 if dtype == "float32" else 2
    if precision is None:
        return weights * float_bytes
    for_a_group = 2 * float_bytes if precision.mode == "affine" else 1
    return weights * precision.bits // 8 + weights // precision.group_size * for_a_group


def precision_of(stored: Weights, path: str, width: int) -> Precision:
    packed, scales = stored[f"{path}.weight"], stored[f"{path}.scales"]
    found = Precision(packed.shape[-1] * 32 // width, width // scales.shape[-1])
    alike = (one for one in FLOAT_MODES.values() if replace(one, mode=found.mode) == found)
    return next(alike) if scales.dtype == mx.uint8 else found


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


def pack_layer(rounded: Rounded, dtype: mx.Dtype) -> Weights:
    """By leaf. Codes are packed, never rounded again."""
    grid, leaves = rounded.grid, {"weight": pack_codes(rounded.codes, rounded.grid.bits)}
    if not grid.is_affine:
        return leaves | {"scales": floats.stored_scales(grid.scales[..., 0], grid.mode)}
    return leaves | {
        "scales": grid.scales[..., 0].astype(dtype),
        "biases": grid.biases[..., 0].astype(dtype),
    }


def leaves_of(stored: Weights, path: str) -> Weights:
    return {leaf: stored[f"{path}.{leaf}"] for leaf in LEAVES if f"{path}.{leaf}" in stored}


def unpack_layer(leaves: Weights, precision: Precision) -> Rounded:
    codes, scales = unpack_codes(leaves["weight"], precision.bits), leaves["scales"][..., None]
    if precision.mode == "affine":
        grid = Grid(to_float32(scales), to_float32(leaves["biases"])[..., None], precision.bits)
    else:
        scales = floats.read_scales(scales, precision.mode)
        grid = Grid(scales, mx.zeros_like(scales), precision.bits, precision.mode)
    return Rounded(grid, codes, no_offsets(codes.shape))


def rows_of(
    stored: Weights,
    path: str,
    width: int,
    index: mx.array | int | slice | None,
    in_float32: bool = True,
) -> mx.array:
    """A layer's weight, packed or not, or what `index` picks along its first axis.

    in_float32: or else in the float type that it is stored in.
    """
    leaves = {k: a if index is None else a[index] for k, a in leaves_of(stored, path).items()}
    leaves = {k: to_float32(a) for k, a in leaves.items()} if in_float32 else leaves
    if "scales" not in leaves:
        return leaves["weight"]
    precision = precision_of(stored, path, width)
    if precision.mode == "affine" and not device.has_only_a_cpu():
        given = leaves["weight"], leaves["scales"], leaves["biases"]
        return mx.dequantize(*given, precision.group_size, precision.bits)
    # On a CPU, MLX's own way takes up to four bytes for every bit.
    rounded = unpack_layer(leaves, precision)
    narrow = leaves["scales"].dtype if precision.mode == "affine" else mx.bfloat16
    return rounded.grid.expand(rounded.codes).astype(mx.float32 if in_float32 else narrow)
