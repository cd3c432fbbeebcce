"""What blocks hand to one another: trees of arrays that start with the hidden state."""

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from distq.methods.weights import is_float

State = Any

_TOLERANCE = 2e-3


def hidden(state: State) -> mx.array:
    return arrays_of(state)[0]


def leaves_of(state: State) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, state)
    return found


def arrays_of(state: State) -> list[mx.array]:
    return [leaf for leaf in leaves_of(state) if isinstance(leaf, mx.array)]


def map_arrays(change: Callable[[mx.array], mx.array], state: State) -> State:
    return tree_map(lambda leaf: change(leaf) if isinstance(leaf, mx.array) else leaf, state)


def with_arrays(state: State, arrays: Iterable[mx.array]) -> State:
    """The same tree with other arrays, in the order of `arrays_of`."""
    given = iter(arrays)
    return map_arrays(lambda _: next(given), state)


def poisoned(array: mx.array) -> mx.array:
    """NaN in the array's shape, at no cost in memory."""
    return mx.broadcast_to(mx.array(float("nan")), array.shape) if is_float(array) else array


def close(found: mx.array, expected: mx.array) -> bool:
    """Token by token, since one huge token would hide the others."""
    if found.shape != expected.shape:
        return False
    found, expected = found[None], expected[None]
    miss, size = mx.square(found - expected).sum(-1), mx.square(expected).sum(-1)
    return bool(mx.all(miss <= _TOLERANCE**2 * size))


def noise(shape: tuple[int, ...]) -> mx.array:
    """Random values from a fixed seed."""
    return mx.random.uniform(-1, 1, shape, key=mx.random.key(0))
