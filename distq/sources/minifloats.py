"""Weights stored as 8 or 4-bit floats with scales (FP8, MXFP4, NVFP4, MXFP8), as plain floats.

All is lazy, and works on a file's own tensors, before the model's `sanitize`.
"""

import math
from typing import Any

import mlx.core as mx

from distq.errors import DistqError, first_line
from distq.methods.weights import Weights
from distq.sources.headers import Tensor

# What a weight's name gains to name its scales. Despite "inv", all of them multiply.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
# These serve 8-bit activations and caches, which the output does not have.
UNUSED = (".input_scale", ".input_scale_ub", "activation_scale", ".k_scale", ".v_scale")
# By the number of 32-bit words that share a scale.
_MLX_MODES = {2: "nvfp4", 4: "mxfp4", 8: "mxfp8"}
_RELEASED_AS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "float-quantized", "mxfp4-pack-quantized")


def is_minifloat_release(quantization: dict[str, Any]) -> bool:
    """Whether a config's quantization entry is that of an FP8 or MXFP4 release."""
    kinds = (quantization.get(key) for key in ("quant_method", "format", "quant_algo"))
    return any(str(kind).lower() in _RELEASED_AS for kind in kinds)


def packed_stacks(tensors: dict[str, Tensor]) -> set[str]:
    """The tensors that hold all of a layer's experts as small floats, and their scales."""
    found: set[str] = set()
    for name, tensor in tensors.items():
        if len(tensor.shape) >= 3 and (tensor.dtype == "F8_E4M3" or name.endswith("_blocks")):
            base, path = name.removesuffix("_blocks"), name.rpartition(".")[0]
            named = [name, f"{path}.scale", *(base + end for end in (*_SCALE_SUFFIXES, "_scales"))]
            found |= {n for n in named if n in tensors and tensors[n].shape[:1] == tensor.shape[:1]}
    return found


def expand(
    model: str,
    tensors: dict[str, Tensor],
    quantization: dict[str, Any],
    dtype: mx.Dtype,
    experts: slice | None,
    stored: Weights,
) -> Weights:
    """tensors: the headers' account of `stored`, since MLX loads FP8 as plain bytes.

    experts: the only ones to keep of each packed stack. MLX would expand a whole one for a slice.
    """
    if experts is not None:
        stacks = packed_stacks(tensors)
        stored = {name: a[experts] if name in stacks else a for name, a in stored.items()}
    try:
        return _expand(stored, tensors, quantization, dtype)
    except (KeyError, ValueError) as error:
        raise DistqError(
            f"In {model}, packed weights and their scales do not match "
            f"({first_line(error)}). Download it again."
        ) from error


def _expand(
    stored: Weights, tensors: dict[str, Tensor], quantization: dict[str, Any], dtype: mx.Dtype
) -> Weights:
    found = dict(stored)
    for name, array in stored.items():
        path = name.rpartition(".")[0]
        if tensors[name].dtype == "F8_E4M3" and name in found and "scale" not in name:
            candidates = [name + suffix for suffix in _SCALE_SUFFIXES] + [f"{path}.scale"]
            scales = next((found.pop(key) for key in candidates if key in found), None)
            found[name] = _from_fp8(name, array, scales, quantization).astype(dtype)
        elif name.endswith("_blocks") and (base := name[:-7]) + "_scales" in found:  # gpt-oss
            words = found.pop(name).view(mx.uint32).flatten(-2)
            found[f"{base}.weight"] = _from_words(words, found.pop(f"{base}_scales"), None, dtype)
        elif name.endswith(".weight_packed") and "mxfp4" in str(quantization.get("format")):
            words, scales = found.pop(name).view(mx.uint32), found.pop(f"{path}.weight_scale")
            found[f"{path}.weight"] = _from_words(words, scales, None, dtype)
        elif name.endswith(".scales") and array.dtype == mx.uint8:  # MLX's own modes
            overall = found.pop(f"{path}.global_scale", None)
            words = found[f"{path}.weight"]
            found[f"{path}.weight"] = _from_words(words, found.pop(name), overall, dtype)
    if any(tensor.dtype == "F8_E4M3" for tensor in tensors.values()):
        return {name: array for name, array in found.items() if not name.endswith(UNUSED)}
    return found


def _from_words(
    words: mx.array, scales: mx.array, overall: mx.array | None, dtype: mx.Dtype
) -> mx.array:
    mode = _MLX_MODES[words.shape[-1] // scales.shape[-1]]
    if overall is not None and overall.ndim:  # one for each expert
        experts = zip(words, scales, overall, strict=True)
        return mx.stack([_from_words(w, s, o, dtype) for w, s, o in experts])
    return mx.dequantize(words, scales, mode=mode, global_scale=overall, dtype=dtype)


def _from_fp8(
    name: str, codes: mx.array, scales: mx.array | None, quantization: dict[str, Any]
) -> mx.array:
    """scales: one for the tensor, or for each row, or for each block of rows and columns."""
    if scales is None:
        if quantization:
            raise DistqError(
                f"{name} is FP8, but its scales are missing or have a name that distq does not "
                "know. Give a 16-bit release of the model."
            )
        return mx.from_fp8(codes, mx.float32)
    if scales.dtype == mx.uint8:  # bare exponents
        scales = (scales.astype(mx.uint32) << 23).view(mx.float32)
    scales = scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    blocks = [1] * codes.ndim + _block_shape(quantization)
    for axis in range(-codes.ndim, 0):
        size, count = codes.shape[axis], scales.shape[axis]
        if count in (1, size):
            continue
        block = blocks[axis] if blocks[axis] > 1 else size // count
        if not block or math.ceil(size / block) != count:
            raise DistqError(
                f"{name} has shape {codes.shape}, which its FP8 scales and the block size in "
                "config.json do not fit. Download the model again."
            )
        scales = mx.take(scales, mx.arange(size) // block, axis)
    return mx.from_fp8(codes, mx.float32) * scales.astype(mx.float32)


def _block_shape(quantization: dict[str, Any]) -> list[int]:
    groups = (quantization.get("config_groups") or {}).values()
    found = [(group.get("weights") or {}).get("block_structure") for group in groups]
    shapes = [quantization.get("weight_block_size"), *found]
    return next((shape for shape in shapes if isinstance(shape, list)), [])
