"""One run of one part: stand-ins for the other blocks, and a record of what the layers saw."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from distq.backend.device import dtype_named
from distq.methods.affine import rows_of
from distq.methods.weights import Weights, is_float
from distq.sources.weights import Dtypes
from distq.tracing.dataflow import Dataflow, contents_of, shared_argument
from distq.tracing.experts import Experts, Loaded, Sorting, run_experts, run_path
from distq.tracing.linear import linear
from distq.tracing.pieces import frozen
from distq.tracing.trees import State, arrays_of, hidden, map_arrays, poisoned

FLOAT32 = Dtypes("float32", frozenset())


@dataclass
class Mixed:
    """What a mixture, the module around some layers of experts, was given and gave.

    inputs: (..., width). choices: (..., experts a token). outputs: (..., experts a token, width).
    """

    inputs: mx.array
    choices: mx.array
    outputs: mx.array | None = None


@dataclass
class Trace:
    """What one call saw, mostly unevaluated. Layers are listed by path, in forward order.

    result: the logits, or (what the block returned, what is carried past it for later blocks).
    given: the shapes of the block's arguments.
    routes: the experts that each row of a layer's input went to.
    """

    entry: mx.array | None = None
    given: list[tuple[int, ...]] = field(default_factory=list)
    result: State = None
    inputs: Weights = field(default_factory=dict)
    outputs: Weights = field(default_factory=dict)
    routes: Weights = field(default_factory=dict)
    sortings: dict[str, Callable[[], Sorting]] = field(default_factory=dict)
    mixtures: dict[str, Mixed] = field(default_factory=dict)
    lookups: Weights = field(default_factory=dict)
    repeated: set[str] = field(default_factory=set)

    def by_expert(self, path: str, rows: mx.array) -> mx.array:
        """A layer's inputs or outputs, sorted by expert."""
        return self.sortings[path]().rows(rows, self.routes[path])


@dataclass(frozen=True, kw_only=True)
class Steer:
    """Changes to a run. `inputs` and `outputs` replace those of the layers that they name.

    nudges: added to outputs. until: the layer or mixture whose input ends the run.
    experts: the only ones to compute. positions: the only ones to make logits for.
    dtypes: those that the parameters are given, and so those of the run.
    """

    inputs: Mapping[str, mx.array] = field(default_factory=dict)
    outputs: Mapping[str, mx.array] = field(default_factory=dict)
    nudges: Mapping[str, mx.array] = field(default_factory=dict)
    until: str | None = None
    experts: range | None = None
    positions: slice | None = None
    dtypes: Dtypes = FLOAT32

    def dtype_of(self, name: str) -> mx.Dtype:
        return mx.float32 if name in self.dtypes.wide else dtype_named(self.dtypes.main)


PLAINLY = Steer()
_NOTHING: Mapping[str, State] = {}


class Finished(Exception):
    """The rest of the forward pass is not wanted."""


@dataclass(frozen=True)
class Call:
    index: int
    weights: Loaded
    outer: Weights
    state: State
    steer: Steer
    dataflow: Dataflow
    caches: list[Any]
    trace: Trace
    head_rows: int | None
    sorts: dict[object, tuple[mx.array, Callable[[], Sorting]]] = field(default_factory=dict)

    def block(self, index: int, forward: Callable[..., State], *args: Any, **kw: Any) -> State:
        last, carried = (None, _NOTHING) if self.state is None else self.state
        cache = next((a for a in (*args, *kw.values()) if any(a is c for c in self.caches)), None)
        shared = shared_argument(args, kw) if self.dataflow.shares_state else None
        if index < self.index:
            contents_of(shared).update(carried.get("shared", {}))
            last = tree_map(lambda leaf: shared if leaf is Ellipsis else leaf, last)
            if cache is not None and f"cache {index}" in carried:
                cache.update_and_fetch(*carried[f"cache {index}"])
            if index == self.index - 1:
                # A copy, because models update their hidden state in place.
                return map_arrays(lambda array: array[...], last)
            if f"result {index}" in carried:
                return (poisoned(hidden(last)), *carried[f"result {index}"])
            return map_arrays(poisoned, last)

        self.trace.entry = hidden((args, kw))[...]
        self.trace.given = [array.shape for array in arrays_of((args, kw))]
        result = forward(*args, **kw)
        kept = {
            f"{kind} {maker}": carried[f"{kind} {maker}"]
            for kind, readers in (
                ("result", self.dataflow.results),
                ("cache", self.dataflow.caches),
            )
            for maker, reader in readers.items()
            if maker < index < reader
        }
        if index in self.dataflow.results:
            kept[f"result {index}"] = tuple(result[1:])
        if cache is not None and index in self.dataflow.caches:
            kept[f"cache {index}"] = tuple(arrays_of(cache.keys_and_values()))
        if shared is not None:  # its contents travel, and a mark stands where it was returned
            kept["shared"] = dict(contents_of(shared))
            result = tree_map(lambda leaf: Ellipsis if leaf is shared else leaf, result)
        self.trace.result = result, kept
        raise Finished

    def linear(self, path: str, forward: Callable[..., mx.array], x: mx.array) -> mx.array:
        if path == self.dataflow.head and self.steer.positions is not None:
            x = x[:, self.steer.positions]
        method, module = getattr(forward, "__func__", None), getattr(forward, "__self__", {})
        plain = method in (nn.Linear.__call__, nn.Embedding.as_linear)
        if plain and path == self.dataflow.head and self.head_rows:
            forward = functools.partial(self._head_in_runs, path, module)
        elif plain:
            forward = functools.partial(_linear, module)
        return self._layer(path, forward, x)

    def _head_in_runs(self, path: str, module: nn.Module, x: mx.array) -> mx.array:
        """Compute logits a run of rows at a time, so that the table is never whole in float32."""
        count, step = len(self.outer[f"{path}.weight"]), self.head_rows or 1
        runs = (slice(start, start + step) for start in range(0, count, step))
        tables = (functools.partial(rows_of, self.outer, path, x.shape[-1], run) for run in runs)
        logits = mx.concatenate([frozen(mx.matmul, table, x) for table in tables], axis=-1)
        logits = logits.astype(self.steer.dtype_of(f"{path}.weight"))
        return logits + module["bias"] if "bias" in module else logits

    def experts(
        self, path: str, forward: Callable[..., mx.array], x: mx.array, routes: mx.array, **kw: Any
    ) -> mx.array:
        given = routes
        routes = mx.broadcast_to(routes, mx.broadcast_shapes(x.shape[:-2], routes.shape))
        # A mixture's layers are given the same routes, which are then sorted only once.
        key = id(given), routes.shape
        if key not in self.sorts:
            count = (
                self.weights[f"{path}.weight"].shape[0] if f"{path}.weight" in self.weights else 0
            )
            self.sorts[key] = given, functools.cache(lambda: Sorting.of(routes, count))
        self.trace.sortings[path] = sorting = self.sorts[key][1]
        self.trace.routes[path] = routes
        stack = self.weights.get(f"{path}.weight")
        if not isinstance(stack, Experts):
            return self._layer(path, lambda x: forward(x, routes, **kw), x)

        def tuned(run: range) -> Any:
            return self.weights.get(f"{run_path(path, run)}.weight")

        def in_runs(x: mx.array) -> mx.array:
            rows = sorting().rows(x, routes)
            output = run_experts(stack, tuned, rows, sorting(), self.steer.experts)
            output = output.reshape(*routes.shape, 1, -1)
            bias = self.weights.get(f"{path}.bias")
            if isinstance(bias, mx.array):
                return output + bias[routes][..., None, :].astype(output.dtype)
            return output

        return self._layer(path, in_runs, x)

    def mixture(self, path: str, forward: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """Record a mixture's call, if it is given tokens and their choices of experts."""
        x, choices, *_ = (*arrays_of(args[:2]), None, None)
        if x is None or choices is None or is_float(choices) or x.shape[:-1] != choices.shape[:-1]:
            return forward(*args, **kw)
        mixed = self.trace.mixtures[path] = Mixed(x, choices)
        if path == self.steer.until:
            raise Finished
        output = self.steer.outputs[path] if path in self.steer.outputs else forward(*args, **kw)
        if isinstance(output, mx.array) and output.shape[:-1] == choices.shape:
            mixed.outputs, output = output, output[...]
        return output

    def lookup(
        self, path: str, width: int, forward: Callable[..., mx.array], ids: mx.array
    ) -> mx.array:
        if (places := self.outer.get(f"{lookup_of(path)}.places")) is not None:
            rows = rows_of(self.outer, lookup_of(path), width, places[ids])  # see `thinned`
        elif f"{path}.weight" in self.outer:
            rows = rows_of(self.outer, path, width, ids)
        else:
            rows = forward(ids)
        self.trace.lookups[path] = rows = rows.astype(self.steer.dtype_of(f"{path}.weight"))
        nudge = self.steer.nudges.get(lookup_of(path))
        return rows[...] if nudge is None else rows + nudge

    def _layer(self, path: str, forward: Callable[..., mx.array], x: mx.array) -> mx.array:
        trace, steer = self.trace, self.steer
        if path in trace.inputs:
            trace.repeated.add(path)
        trace.inputs[path] = x = steer.inputs.get(path, x)
        if path == steer.until:
            raise Finished
        output = steer.outputs[path] if path in steer.outputs else forward(x)
        trace.outputs[path] = output
        return output + steer.nudges[path] if path in steer.nudges else output[...]


def lookup_of(table: str) -> str:
    """The path that stands for a table's lookups, as distinct from its use as a head."""
    return f"{table}[]"


def _linear(module: nn.Linear, x: mx.array) -> mx.array:
    output = linear(x, module["weight"])
    return output + module["bias"] if "bias" in module else output
