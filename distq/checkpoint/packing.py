"""Turn a draft into the arrays that MLX's loaders read. Codes are packed, never re-rounded."""

import math

import mlx.core as mx
import numpy as np

from distq.backend.device import dtype_name
from distq.backend.unpacking import unpack_codes
from distq.errors import DistqError
from distq.methods.draft import Draft, Weights, cast_floats, to_float32
from distq.methods.grid import Grid, Rounded
from distq.models.network import Network
from distq.models.trees import is_float
from distq.settings import Precision


def pack_codes(codes: mx.array, bits: int) -> mx.array:
    """A little-endian bit stream: (..., columns) uint8 to (..., columns · bits / 32) uint32."""
    eights = np.asarray(codes).reshape(-1, 8)
    words = np.zeros(len(eights), "<u8")
    for position in range(8):
        words |= eights[:, position].astype("<u8") << np.uint64(position * bits)
    stream = np.ascontiguousarray(words.view(np.uint8).reshape(-1, 8)[:, :bits])
    return mx.array(stream.reshape(*codes.shape[:-1], -1).view("<u4"))


def unpack_layer(
    packed: mx.array, scales: mx.array, biases: mx.array, precision: Precision
) -> Rounded:
    codes = unpack_codes(packed, precision.bits)
    grid = Grid(to_float32(scales)[..., None], to_float32(biases)[..., None], precision.bits)
    return Rounded(grid, codes, mx.zeros(codes.shape, mx.float16))


def unpack(stored: Weights, network: Network) -> Draft:
    """The draft that `pack` would turn back into these arrays. Lazy."""
    rounded, plain = {}, {name: to_float32(array) for name, array in stored.items()}
    for path, precision in network.precisions_in(stored).items():
        packed, scales, biases = (
            plain.pop(f"{path}.{key}").flatten(0, -2) for key in ("weight", "scales", "biases")
        )
        rounded[path] = unpack_layer(packed, scales, biases, precision)
    return Draft(rounded, plain)


def pack(draft: Draft, shapes: dict[str, tuple[int, ...]], dtype: mx.Dtype) -> Weights:
    """shapes: restores whole stacks, which a draft holds as matrices."""
    stored = {name: cast_floats(array, dtype) for name, array in draft.plain.items()}
    for path, rounded in draft.rounded.items():
        whole = shapes.get(f"{path}.weight", ())
        rows = (whole if math.prod(whole) == rounded.codes.size else rounded.codes.shape)[:-1]
        stored[f"{path}.weight"] = pack_codes(rounded.codes, rounded.grid.bits).reshape(*rows, -1)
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
