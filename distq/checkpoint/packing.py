"""A part's weights as the arrays that MLX's loaders read. Codes are packed, never re-rounded."""

import math

import mlx.core as mx

from distq.backend.device import dtype_name
from distq.errors import DistqError
from distq.methods import affine
from distq.methods.weights import Unpacked, Weights, cast_floats, to_float32
from distq.tracing.network import Network
from distq.tracing.trees import is_float


def unpack(stored: Weights, network: Network) -> Unpacked:
    """The weights that `pack` would turn back into these arrays. Lazy."""
    rounded, plain = {}, {name: to_float32(array) for name, array in stored.items()}
    for path, precision in network.precisions_in(stored).items():
        packed, scales, biases = (
            plain.pop(f"{path}.{key}").flatten(0, -2) for key in affine.LEAVES
        )
        rounded[path] = affine.unpack_layer(packed, scales, biases, precision.bits)
    return Unpacked(rounded, plain)


def pack(unpacked: Unpacked, shapes: dict[str, tuple[int, ...]], dtype: mx.Dtype) -> Weights:
    """shapes: restores whole stacks, which are unpacked as matrices."""
    stored = {name: cast_floats(array, dtype) for name, array in unpacked.plain.items()}
    for path, rounded in unpacked.rounded.items():
        whole = shapes.get(f"{path}.weight", ())
        rows = (whole if math.prod(whole) == rounded.codes.size else rounded.codes.shape)[:-1]
        stored[f"{path}.weight"] = affine.pack_codes(rounded.codes, rounded.grid.bits).reshape(
            *rows, -1
        )
        stored[f"{path}.scales"] = rounded.grid.scales.reshape(*rows, -1).astype(dtype)
        stored[f"{path}.biases"] = rounded.grid.biases.reshape(*rows, -1).astype(dtype)
    for name, array in stored.items():
        if not _is_finite(array):
            raise DistqError(
                f"{name} is not finite as {dtype_name(dtype)}. If the source's weights "
                "are finite, they are too large for that type: pass --dtype bfloat16."
            )
    return stored


def _is_finite(array: mx.array) -> bool:
    return not is_float(array) or bool(mx.all(mx.isfinite(array)))
