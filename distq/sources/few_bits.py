"""Weights that a release stores in few bits, as plain floats: FP8, MXFP4, NVFP4, INT4 and INT8.

A format is told by its tensors' names, types and shapes, since configs label one format in many
ways. All is lazy, and works on a file's own tensors, before the model's `sanitize`.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from distq.errors import DistqError, first_line
from distq.methods import affine, floats
from distq.methods.weights import Weights
from distq.settings import GROUP_SIZES, Precision
from distq.settings.quantize import FLOAT_MODES
from distq.sources.headers import Tensor

Tensors = Mapping[str, Tensor]
Scheme = dict[str, Any]  # a config's quantization_config

# These serve few-bit activations and caches, which the output does not have, or repeat a shape.
_UNUSED = re.compile(
    r"[._](input_(global_)?scale(_ub)?|input_zero_point|activation_scale|qscale_act|weight_shape)$"
    r"|\.[qkv]_scale$"
)
_MLX_MODES = {2: "nvfp4", 4: "mxfp4", 8: "mxfp8"}  # by the 32-bit words that share a scale
_EXPONENTS = ("U8", "F8_E8M0")
_RELEASED_BY = ("compressed-tensors", "modelopt")


@dataclass(frozen=True)
class Packed:
    """One weight. parts: the tensors that `expand` takes, its codes first.

    exact: the precision in which MLX can hold the same values, if there is one.
    """

    name: str
    parts: tuple[str, ...]
    expand: Callable[..., mx.array]
    exact: Precision | None = None


def is_readable(scheme: Scheme) -> bool:
    """Whether a config names a format in which makers release their models."""
    named = json.dumps([value for value in scheme.values() if isinstance(value, str)]).lower()
    is_float = re.search(r"fp8|e4m3|float8|(mx|nv)fp4", named) and "mode" not in scheme
    return bool(is_float) or str(scheme.get("quant_method")).startswith(_RELEASED_BY)


def promised(config: Mapping[str, Any], scheme: Scheme) -> Precision | None:
    """What a config says that MLX can hold exactly, for a plan that has no tensors yet."""
    if "mxfp4" in f"{scheme.get('quant_method')} {scheme.get('format')}":
        return FLOAT_MODES["mxfp4"]
    if config.get("expert_dtype") == "fp4" and "moe_quant_algo" not in scheme:
        return FLOAT_MODES["mxfp4"]
    for one in _weight_schemes(scheme):
        if (one.get("type"), one.get("num_bits"), one.get("symmetric")) == ("int", 4, True):
            return _in_groups_of(one.get("group_size") or max(GROUP_SIZES), 4)
    return None


def find(tensors: Tensors, scheme: Scheme) -> Iterator[Packed]:
    for name, tensor in tensors.items():
        if tensor.dtype in ("F8_E4M3", "U8", "I8", "I32", "U32") and "scale" not in name:
            readers = (_mlx_floats, _nvfp4, _mxfp4, _fp8, _integers)
            yield from filter(None, [_first(read(name, tensors, scheme) for read in readers)])


def stacks(tensors: Tensors, scheme: Scheme) -> set[str]:
    """The tensors that hold all of a layer's experts in few bits, and their scales."""
    return {
        part
        for one in find(tensors, scheme)
        if len(shape := tensors[one.parts[0]].shape) >= 3
        for part in one.parts
        if tensors[part].shape[:1] == shape[:1]
    }


def is_unused(name: str) -> bool:
    return bool(_UNUSED.search(name))


def expand(
    model: str,
    tensors: Tensors,
    scheme: Scheme,
    dtype: mx.Dtype,
    experts: slice | None,
    stored: Weights,
) -> Weights:
    """tensors: the headers' account of `stored`, since MLX loads FP8 as plain bytes.

    experts: the only ones to keep of each packed stack. MLX would expand a whole one for a slice.
    """
    found, sliced = dict(stored), stacks(tensors, scheme) if experts else ()
    try:
        packed = list(find(tensors, scheme))
        for one in packed:
            parts = [found.pop(n)[experts] if n in sliced else found.pop(n) for n in one.parts]
            found[one.name] = one.expand(*parts).astype(dtype)
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise DistqError(
            f"In {model}, packed weights and their scales do not match "
            f"({first_line(error)}). Download it again."
        ) from error
    return {name: array for name, array in found.items() if not (packed and is_unused(name))}


def _first(found: Iterator[Packed | None]) -> Packed | None:
    return next(filter(None, found), None)


def _beside(name: str, tensors: Tensors, *leaves: str) -> str | None:
    """A tensor that belongs to these codes: path.leaf, or for a fused stack name_leaf."""
    path = re.sub(r"\.weight(_packed)?$|_blocks$", "", name)
    names = (f"{path}{joint}{leaf}" for leaf in leaves for joint in "._")
    return next((one for one in names if one in tensors), None)


def _mlx_floats(name: str, tensors: Tensors, _: Scheme) -> Packed | None:
    """MLX's own modes of small floats."""
    scales = _beside(name, tensors, "scales")
    if tensors[name].dtype != "U32" or scales is None or tensors[scales].dtype != "U8":
        return None
    mode = _MLX_MODES[tensors[name].shape[-1] // tensors[scales].shape[-1]]
    overall = _beside(name, tensors, "global_scale")
    return Packed(name, (name, scales, *filter(None, [overall])), partial(_from_mlx, mode))


def _nvfp4(name: str, tensors: Tensors, _: Scheme) -> Packed | None:
    """Two 4-bit floats a byte, an FP8 scale for each 16, and a float32 scale for the tensor."""
    scales = _beside(name, tensors, "weight_scale")
    if tensors[name].dtype != "U8" or scales is None or tensors[scales].dtype != "F8_E4M3":
        return None
    factor, divisor = (_beside(name, tensors, f"weight_{s}") for s in ("scale_2", "global_scale"))
    # Some fused stacks lie as (experts, inputs, outputs).
    axis = -1 if tensors[name].shape[-1] == 8 * tensors[scales].shape[-1] else -2

    def expanded(codes: mx.array, scales: mx.array, overall: mx.array) -> mx.array:
        codes, scales = (mx.contiguous(array.swapaxes(axis, -1)) for array in (codes, scales))
        values = _from_words("nvfp4", codes, scales).swapaxes(axis, -1)
        return values * _by_leading_axes(1 / overall if divisor else overall, values)

    parts = name, scales, factor or divisor or f"{scales}_2"
    return Packed(name.removesuffix("_packed"), parts, expanded)


def _mxfp4(name: str, tensors: Tensors, _: Scheme) -> Packed | None:
    """Two 4-bit floats a byte, and a power of two for each 32. gpt-oss calls those blocks."""
    scales = _beside(name, tensors, "scales", "weight_scale", "scale")
    if tensors[name].dtype not in ("U8", "I8") or not scales:
        return None
    if tensors[scales].dtype not in _EXPONENTS:
        return None

    def expanded(codes: mx.array, scales: mx.array) -> mx.array:
        return _from_words("mxfp4", codes.reshape(*scales.shape[:-1], -1), scales)

    weight = re.sub("_blocks$", ".weight", name.removesuffix("_packed"))
    return Packed(weight, (name, scales), expanded, FLOAT_MODES["mxfp4"])


def _fp8(name: str, tensors: Tensors, scheme: Scheme) -> Packed | None:
    """Scales for the tensor, its rows, or blocks of it. Despite "inv", all of them multiply."""
    if tensors[name].dtype != "F8_E4M3":
        return None
    leaves = "weight_scale_inv", "weight_scale", "scale_inv", "scale", "qscale_weight"
    if (scales := _beside(name, tensors, *leaves)) is None:
        if scheme:
            raise DistqError(
                f"{name} is FP8, but its scales are missing or have a name that distq does not "
                "know. Give a 16-bit release of the model."
            )
        return Packed(name, (name,), partial(mx.from_fp8, dtype=mx.float32))
    shapes = [one.get("block_structure") for one in _weight_schemes(scheme)]
    block = next((s for s in [scheme.get("weight_block_size"), *shapes] if isinstance(s, list)), [])

    def expanded(codes: mx.array, scales: mx.array) -> mx.array:
        if scales.dtype == mx.uint8:
            scales = floats.read_scales(scales, "mxfp8")
        return mx.from_fp8(codes, mx.float32) * _spread(scales, codes.shape, block)

    exact = FLOAT_MODES["mxfp8"] if tensors[scales].dtype in _EXPONENTS else None
    return Packed(name, (name, scales), expanded, exact)


def _integers(name: str, tensors: Tensors, scheme: Scheme) -> Packed | None:
    """compressed-tensors' INT8, and its INT4 or INT8 that is packed into 32-bit words."""
    scales, is_packed = _beside(name, tensors, "weight_scale"), name.endswith("weight_packed")
    if scales is None or tensors[name].dtype != ("I32" if is_packed else "I8"):
        return None
    widths = {one["num_bits"] for one in _weight_schemes(scheme) if one.get("type") == "int"}
    if is_packed and (len(widths) != 1 or not widths <= {4, 8}):
        raise DistqError(
            f"{name} holds packed integers, and config.json does not give one width of 4 or 8 bits "
            "for them. Give a 16-bit release of the model."
        )
    bits = widths.pop() if is_packed else 8
    zeros, order = (_beside(name, tensors, f"weight_{leaf}") for leaf in ("zero_point", "g_idx"))

    def signed(words: mx.array) -> mx.array:
        codes = affine.unpack_codes(words.view(mx.uint32), bits)
        return codes.astype(mx.float32) - int(2 ** (bits - 1))

    def expanded(codes: mx.array, scales: mx.array, *others: mx.array) -> mx.array:
        def by_weight(by_group: mx.array) -> mx.array:
            return by_group[..., others[-1]] if order else _spread(by_group, values.shape, [])

        values = signed(codes) if is_packed else codes.astype(mx.float32)
        if zeros and others[0].dtype == mx.int32:  # packed along the rows
            values = values - by_weight(signed(mx.contiguous(others[0].T)).T[: len(scales)])
        elif zeros:
            values = values - by_weight(others[0])
        return values * by_weight(scales)

    columns = tensors[name].shape[-1] * (32 // bits if is_packed else 1)
    is_exact = bits == 4 and not (zeros or order) and tensors[scales].dtype in ("BF16", "F16")
    exact = _in_groups_of(columns // tensors[scales].shape[-1], bits) if is_exact else None
    parts = name, scales, *filter(None, [zeros, order])
    return Packed(name.removesuffix("_packed"), parts, expanded, exact)


def _from_mlx(mode: str, words: mx.array, scales: mx.array, *largest: mx.array) -> mx.array:
    values = _from_words(mode, words, scales)
    return values * _by_leading_axes(largest[0] / (6 * 448), values) if largest else values


def _from_words(mode: str, codes: mx.array, scales: mx.array) -> mx.array:
    layer = affine.unpack_layer(
        {"weight": codes.view(mx.uint32), "scales": scales}, FLOAT_MODES[mode]
    )
    return layer.grid.expand(layer.codes)


def _by_leading_axes(scales: mx.array, values: mx.array) -> mx.array:
    return scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim)).astype(mx.float32)


def _spread(scales: mx.array, shape: tuple[int, ...], block: list[int]) -> mx.array:
    """Scales that broadcast over a weight. block: the rows and columns of each, if known."""
    if scales.ndim == len(shape) + 2:  # ModelOpt's: (blocks of rows, 1, blocks of columns, 1)
        scales = scales.squeeze((-3, -1))
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim)).astype(mx.float32)
    blocks = [1] * len(shape) + block
    for axis in range(-len(shape), 0):
        size, count = shape[axis], scales.shape[axis]
        if count not in (1, size):
            each = blocks[axis] if blocks[axis] > 1 else size // count
            if math.ceil(size / each) != count:
                raise ValueError(f"a weight of shape {shape} and the block size in config.json")
            scales = mx.take(scales, mx.arange(size) // each, axis)
    return scales


def _in_groups_of(columns: int, bits: int) -> Precision | None:
    sizes = [size for size in GROUP_SIZES if columns % size == 0]
    return Precision(bits, max(sizes)) if sizes else None


def _weight_schemes(scheme: Scheme) -> list[Scheme]:
    return [group.get("weights") or {} for group in (scheme.get("config_groups") or {}).values()]
