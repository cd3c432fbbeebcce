"""What one forward pass without weights shows of a model. MLX is lazy, so nothing is computed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from distq.tracing.trees import State, arrays_of, leaves_of

TOKENS = 8


class Untraceable(Exception):
    """The model cannot be run a block at a time. The text says why."""


@dataclass
class Dataflow:
    """reads: by path, a number that layers with one input share, and its rows per token.

    results, caches: by block, the last block that reads its return value or its cache.
    exposed: layers whose weight the model reads itself, which packing would break.
    head: the layer that makes the logits; a table, if the embeddings are tied.
    state_floats: per token, the most that lies between two blocks.
    by_token: the tables that are looked up by the tokens themselves, and by nothing else.
    window_axis: of the hidden state. None if windows cannot run together.
    shares_state: every block is given one object, in which it may leave arrays for later ones.
    """

    reads: dict[str, tuple[int, float]] = field(default_factory=dict)
    results: dict[int, int] = field(default_factory=dict)
    caches: dict[int, int] = field(default_factory=dict)
    exposed: set[str] = field(default_factory=set)
    state_floats: int = 0
    head: str | None = None
    by_token: set[str] = field(default_factory=set)
    window_axis: int | None = 0
    shares_state: bool = False


def holds_state(argument: object) -> bool:
    """A dictionary or a plain object, unlike an array, a module or a cache."""
    is_plain = hasattr(argument, "__dict__") and not (
        callable(argument) or hasattr(argument, "state")
    )
    return type(argument) is dict or (is_plain and not isinstance(argument, mx.array))


def shared_argument(args: tuple[Any, ...], kw: dict[str, Any]) -> Any:
    return next(filter(holds_state, (*args, *kw.values())), None)


def contents_of(shared: Any) -> dict[str, Any]:
    return shared if isinstance(shared, dict) else getattr(shared, "__dict__", {})


class DataflowProbe:
    """Watches a whole forward pass, and notes its dataflow."""

    def __init__(self, tokens: mx.array, caches: list[Any] | None) -> None:
        self.dataflow, self._tokens = Dataflow(), tokens
        self._by_other_ids: set[str] = set()
        self._inside: str | None = None
        self._caches = {id(cache) for cache in caches or ()}
        self._calls = 0
        self._held: list[Any] = []  # keeps ids unique
        self._made_by: dict[int, int] = {}
        self._first_seen_by: dict[int, int] = {}
        self._floats: dict[int, int] = defaultdict(int)

    def block(self, index: int, forward: Callable[..., State], *args: Any, **kw: Any) -> State:
        if index != self._calls:
            raise Untraceable("it does not run each of its blocks once, in order")
        self._calls += 1
        for argument in (*args, *kw.values()):
            first = self._first_seen_by.setdefault(id(argument), index)
            if first < index and id(argument) in self._caches:
                self.dataflow.caches[first] = index
            elif first < index and holds_state(argument):
                self.dataflow.shares_state, self.dataflow.window_axis = True, None
        for array in arrays_of((args, kw)):
            if self._made_by.get(id(array), index) < index - 1:
                self.dataflow.results[self._made_by[id(array)]] = index
        result = forward(*args, **kw)
        given = [id(argument) for argument in (*args, *kw.values()) if holds_state(argument)]
        plain = mx.array | int | float | None
        if not all(isinstance(x, plain) or id(x) in given for x in leaves_of(result)):
            raise Untraceable("its blocks return objects that are not arrays")
        for array in arrays_of(result)[1:]:
            self._made_by[id(array)] = index
        shape, *others = (array.shape for array in arrays_of(result))
        if 1 not in shape or any(other[:1] not in ((), (1,)) for other in others):
            self.dataflow.window_axis = None
        elif self.dataflow.window_axis is not None:
            self.dataflow.window_axis = shape.index(1)
        state = result, contents_of(shared_argument(args, kw))
        self._floats[index] = sum(array.size for array in arrays_of(state)) // TOKENS
        self._held += [args, kw, result]
        self.dataflow.head = None
        return result

    def layer(
        self, role: str, path: str, forward: Callable[..., Any], *args: Any, **kw: Any
    ) -> Any:
        if role in ("linear", "experts"):
            x = args[0]
            rows = x.size // x.shape[-1]
            rows = max(rows, args[1].size) if role == "experts" else rows
            self.dataflow.reads[path] = id(x), rows / TOKENS
            self.dataflow.head = path
            self._held.append(x)
        elif role == "lookup":
            (self.dataflow.by_token if args[0] is self._tokens else self._by_other_ids).add(path)
        self._inside = path
        output = forward(*args, **kw)
        self._inside = None
        if not isinstance(output, mx.array):
            raise Untraceable(f"its layer {path} returns more than one array")
        return output

    def weight_read(self, path: str) -> None:
        if self._inside != path:
            self.dataflow.exposed.add(path)

    def finish(self, depth: int) -> Dataflow:
        if self._calls != depth:
            raise Untraceable("it does not call its blocks in the usual way")
        self.dataflow.state_floats = max(self._floats.values())
        self.dataflow.by_token -= self._by_other_ids
        return self.dataflow
