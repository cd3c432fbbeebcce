"""Arrays of any type as one run of 32-bit words, since few large messages beat many small."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from distq.backend.device import dtype_name, dtype_named
from distq.cluster.collectives import Arrays

# MPI counts are 32-bit, and a message is held several times while it travels.
MESSAGE_BYTES = 2**25
_ALIGNMENT = 8

Kind = tuple[tuple[int, ...], str]
Kinds = dict[str, Kind]


def kinds_of(arrays: Arrays) -> Kinds:
    return {name: (array.shape, dtype_name(array.dtype)) for name, array in arrays.items()}


def size_of(kind: Kind) -> int:
    return math.prod(kind[0]) * dtype_named(kind[1]).size


def blank(kinds: Kinds) -> mx.array:
    size = sum(_padded(size_of(kind)) for kind in kinds.values())
    return mx.zeros(max(size, _ALIGNMENT) // 4, mx.int32)


def join(arrays: Arrays, kinds: Kinds) -> mx.array:
    parts = []
    for array in (arrays[name] for name in kinds if arrays[name].size):
        gap = mx.zeros(_padded(array.nbytes) - array.nbytes, mx.uint8)
        parts += [array.reshape(-1).view(mx.uint8), gap]
    return mx.concatenate(parts).view(mx.int32) if parts else blank(kinds)


def split(words: mx.array, kinds: Kinds) -> Arrays:
    arrays, start, flat = {}, 0, words.view(mx.uint8)
    for name, (shape, dtype) in kinds.items():
        size = size_of((shape, dtype))
        if size:
            arrays[name] = flat[start : start + size].view(dtype_named(dtype)).reshape(shape)
        else:
            arrays[name] = mx.zeros(shape, dtype_named(dtype))
        start += _padded(size)
    mx.eval(arrays)
    return arrays


def bundles(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Names whose arrays travel together. sizes: in bytes."""
    names: list[str] = []
    held = 0
    for name, size in sizes.items():
        if names and held + size > MESSAGE_BYTES:
            yield names
            names, held = [], 0
        names.append(name)
        held += size
    if names:
        yield names


@dataclass(frozen=True)
class _Slot:
    name: str


def take_apart(tree: Any) -> tuple[Any, Arrays]:
    """A tree with slots where its arrays were, and those arrays."""
    arrays: Arrays = {}

    def vacate(leaf: Any) -> Any:
        if not isinstance(leaf, mx.array):
            return leaf
        slot = _Slot(str(len(arrays)))
        arrays[slot.name] = leaf
        return slot

    return tree_map(vacate, tree), arrays


def put_together(skeleton: Any, arrays: Arrays) -> Any:
    return tree_map(lambda leaf: arrays[leaf.name] if isinstance(leaf, _Slot) else leaf, skeleton)


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
