"""Expand MLX's affine format. On a CPU, MLX's own way takes up to four bytes for every bit."""

import math

import mlx.core as mx

from distq.backend import device


def dequantize(
    packed: mx.array, scales: mx.array, biases: mx.array, group_size: int, bits: int
) -> mx.array:
    """The values of `mx.dequantize`, for float32 scales. Lazy."""
    if not device.on_cpu():
        return mx.dequantize(packed, scales, biases, group_size, bits)
    codes = unpack_codes(packed, bits).reshape(*scales.shape, group_size)
    return (codes * scales[..., None] + biases[..., None]).flatten(-2)


def unpack_codes(packed: mx.array, bits: int) -> mx.array:
    """(..., columns · bits / 32) uint32 to (..., columns) uint8. Lazy."""
    run = math.lcm(bits, 8)
    octets = mx.contiguous(packed.view(mx.uint8).reshape(-1, run // 8).T)
    codes = []
    for start in range(0, run, bits):
        octet, shift = divmod(start, 8)
        code = octets[octet] >> shift
        if shift + bits > 8:
            code |= octets[octet + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return mx.stack(codes, axis=1).reshape(*packed.shape[:-1], -1)
