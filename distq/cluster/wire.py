"""Arrays of any type and size as bytes, cut into messages: few large ones beat many small.

MLX's dimensions and MPI's counts are 32-bit, so an array is only ever flattened in NumPy.
"""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from distq.backend.device import dtype_name, dtype_named
from distq.cluster.collectives import Arrays

MESSAGE_BYTES = 2**25  # a message is held several times while it travels

Kinds = dict[str, tuple[tuple[int, ...], str]]
Spans = list[np.ndarray]


def kinds_of(arrays: Arrays) -> Kinds:
    return {name: (array.shape, dtype_name(array.dtype)) for name, array in arrays.items()}


def blank(kinds: Kinds) -> Arrays:
    """Arrays to be filled through their `octets`."""
    arrays = {name: mx.zeros(shape, dtype_named(dtype)) for name, (shape, dtype) in kinds.items()}
    mx.eval(arrays)
    return arrays


def octets(array: mx.array) -> np.ndarray:
    """(bytes,) uint8: the array's own memory, if that is contiguous."""
    plain = array.view(mx.uint16, stream=mx.cpu) if array.dtype == mx.bfloat16 else array
    return np.ascontiguousarray(plain).reshape(-1).view(np.uint8)


def messages(flats: Iterable[np.ndarray], sharers: int = 1) -> Iterator[Spans]:
    """Views of flat arrays, in order. sharers: how many such messages travel as one."""
    spans: Spans = []
    room = most = MESSAGE_BYTES // sharers // 8 * 8
    for flat in flats:
        while flat.size:
            span, flat = np.split(flat, [room // flat.itemsize])
            spans.append(span)
            if not (room := room - span.nbytes):
                yield spans
                spans, room = [], most
    if spans:
        yield spans


def words(spans: Spans, size: int = 0) -> mx.array:
    """The spans' bytes as int32, with zeros up to `size` bytes."""
    held = sum(map(len, spans))
    gap = np.zeros(-(-max(size, held) // 4) * 4 - held, np.uint8)
    return mx.array(np.concatenate([*spans, gap]).view(np.int32))


def scatter(message: mx.array, spans: Spans) -> None:
    flat = octets(message)
    for span in spans:
        span[:], flat = flat[: span.nbytes].view(span.dtype), flat[span.nbytes :]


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


def dump(tree: Any, file: IO[bytes]) -> None:
    skeleton, arrays = take_apart(tree)
    pickle.dump((skeleton, kinds_of(arrays)), file)
    file.writelines(octets(array).data for array in arrays.values())


def load(file: Any) -> Any:
    """The next tree that this job's own `dump` wrote."""
    skeleton, kinds = pickle.load(file)
    arrays = blank(kinds)
    for array in arrays.values():
        file.readinto(octets(array).data)
    return put_together(skeleton, arrays)
