"""Run one part of a model at a time, whatever its architecture.

The model's own forward pass runs with its other blocks stubbed out, so masks and other
arguments are made as usual. MLX is lazy: what the wanted part does not use is never computed.
Weights are lent for one call. Outside it they are NaN, as are the outputs of stubs that should
not matter, so a model that breaks these assumptions fails instead of going quietly wrong.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from distq.backend import kernels
from distq.methods.affine import precision_of, rows_of
from distq.methods.rounding import WEIGHTS_AT_ONCE
from distq.methods.weights import Weights, cast_floats, to_float32
from distq.settings import Precision
from distq.tracing import hooks, pieces
from distq.tracing.call import Call, Finished, Steer, Trace
from distq.tracing.dataflow import TOKENS, Dataflow, DataflowProbe
from distq.tracing.experts import Experts, Loaded
from distq.tracing.trees import State, poisoned

Part = int | None  # a block, or None for all that lies outside the blocks

_LEAST_RUNS, _WEIGHTS_IN_A_RUN = 8, 2**25
_PIECES_HELD = 8  # a piece of attention or of a recurrence, with its temporaries and gradients


@dataclass(frozen=True)
class Layer:
    """A weight that MLX can store quantized. Nothing is known of an "other" layer's inputs."""

    kind: Literal["linear", "table", "experts", "other"]
    shape: tuple[int, ...]
    part: Part


@dataclass(frozen=True)
class Splits:
    """How work is cut up to fit in memory. None: it is not.

    piece_bytes: see `pieces`. head_rows: of the head, to expand at a time.
    holds_experts: they stay expanded from one batch of windows to the next.
    """

    piece_bytes: int | None = None
    head_rows: int | None = None
    holds_experts: bool = False

    @staticmethod
    def within(spare: int, whole_head: int, width: int) -> tuple["Splits", int]:
        """The largest pieces that `spare` bytes allow, and the bytes that they take."""
        # A power of four, so that a little more or less free memory changes nothing.
        piece = 4 ** int(math.log(max(spare // 4 // _PIECES_HELD, 1), 4))
        if whole_head <= spare * 3 // 4:
            return Splits(piece), max(_PIECES_HELD * piece, whole_head)
        return Splits(piece, max(1, WEIGHTS_AT_ONCE // width)), _PIECES_HELD * piece


class Network:
    """A model's structure, without its weights.

    loads_float32: or else `load` keeps the checkpoint's 16 bits, for passes that run in so many.
    """

    loads_float32 = True

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = modules = dict(model.named_modules())
        paths = {id(module): path for path, module in modules.items()}
        self._prefixes = [f"{paths[id(block)]}." for block in model.layers]
        self.depth = len(self._prefixes)
        parameters = dict(tree_flatten(model.parameters()))
        self.shapes = {name: p.shape for name, p in parameters.items()}
        self.weight_count = sum(p.size for p in parameters.values())
        self._slots = {name: hooks.slot(model, name) for name in parameters}
        for name, (owner, key) in self._slots.items():
            owner[key] = poisoned(parameters[name])
        self.splits = Splits()

        self.layers: dict[str, Layer] = {}
        for path in (name.removesuffix(".weight") for name in parameters):
            if hasattr(modules.get(path), "to_quantized"):
                self.layers[path] = self._watch_layer(path, modules[path])
        around = (p.rpartition(".")[0] for p, one in self.layers.items() if one.kind == "experts")
        self.mixtures = [path for path in dict.fromkeys(around) if callable(modules.get(path))]
        for path in self.mixtures:
            hooks.intercept(modules[path], "__call__", self._dispatch, ("mixture", path))
        for index, block in enumerate(filter(callable, model.layers)):
            hooks.intercept(block, "__call__", self._dispatch, ("block", index))
        self._call: Call | DataflowProbe | None = None
        # Where a module may keep what it derives from its weights, which here are only lent.
        unset = ((m, key, value) for m in modules.values() for key, value in vars(m).items())
        self._derived = [(m, key) for m, key, value in unset if value is None and key[0] == "_"]

    @functools.cached_property
    def dataflow(self) -> Dataflow:
        caches = self.model.make_cache() if hasattr(self.model, "make_cache") else None
        # Only with fewer caches than blocks can two blocks share one.
        caches = caches if caches and len(caches) < self.depth else None
        tokens = mx.zeros((1, TOKENS), mx.int32)
        probe = DataflowProbe(tokens, caches)
        with self._running(probe, {name: owner[key] for name, (owner, key) in self._slots.items()}):
            logits = self.model(tokens, cache=caches)
        head = probe.dataflow.head
        if head is not None and self.layers[head].shape[0] < logits.shape[-1]:
            probe.dataflow.head = None
        return probe.finish(self.depth)

    def part_of(self, name: str) -> Part:
        return next((i for i, prefix in enumerate(self._prefixes) if name.startswith(prefix)), None)

    def local_name(self, name: str) -> str:
        """A name without its block's prefix."""
        part = self.part_of(name)
        return name if part is None else name.removeprefix(self._prefixes[part])

    def trace(
        self,
        index: int,
        weights: Loaded,
        outer: Weights,
        tokens: mx.array,
        state: State,
        steer: Steer,
    ) -> Trace:
        """Run block `index` on what the blocks before left; at `depth`, make the logits.

        tokens: (windows, length). outer: as stored, so a lookup expands only the rows it needs.
        """
        caches = self.model.make_cache() if self.dataflow.caches else None
        rows = self.splits.head_rows
        call = Call(index, weights, outer, state, steer, self.dataflow, caches or [], Trace(), rows)
        lent = {
            name: cast_floats(weight, steer.dtype_of(name))
            for name, weight in weights.items()
            if name in self._slots and isinstance(weight, mx.array)
        }
        in_pieces = pieces.of_at_most(self.splits.piece_bytes)
        with self._running(call, lent), in_pieces, contextlib.suppress(Finished):
            call.trace.result = self.model(tokens, cache=caches)
        return call.trace

    @contextlib.contextmanager
    def differentiable(self) -> Iterator[None]:
        with (
            hooks.without_metal_kernels(),
            hooks.with_constant_choices(),
            hooks.with_gradients_through_roundings(),
            hooks.with_plain_attention_for_sinks(),
            kernels.differentiating(),
        ):
            yield

    def lending(self, weights: Weights) -> contextlib.AbstractContextManager[None]:
        """Give the model these weights for the length of a plain call of the whole of it."""
        return self._running(None, weights)

    def expand(self, stored: Weights, in_float32: bool = True) -> Weights:
        """Float weights from the arrays of a checkpoint, packed or not. Lazy."""
        weights = {
            n: to_float32(a) if in_float32 else a for n, a in stored.items() if n in self.shapes
        }
        for path in self.precisions_in(stored):
            width = self.layers[path].shape[-1]
            weights[f"{path}.weight"] = rows_of(stored, path, width, None, in_float32)
        return weights

    def load(self, stored: Weights) -> dict[str, mx.array | Experts]:
        """Weights that are ready to run. Experts are expanded a run at a time, as they are run."""
        loaded: dict[str, mx.array | Experts] = dict(self.expand(stored, self.loads_float32))
        for name in loaded:
            path = name.removesuffix(".weight")
            if self.holds_experts(name):
                shape = self.layers[path].shape
                read = functools.partial(_run_of, stored, path, shape[-1])
                loaded[name] = self.ready(Experts(shape, self.experts_in_a_run, read))
        return loaded

    def ready(self, experts: Experts) -> Experts:
        experts = replace(experts, in_float32=self.loads_float32)
        return experts.holding() if self.splits.holds_experts else experts

    @functools.cached_property
    def experts_in_a_run(self) -> int:
        """How many experts are expanded, stored and tuned as one array."""
        shapes = [layer.shape for layer in self.layers.values() if layer.kind == "experts"]
        fitting = (min(n // _LEAST_RUNS, _WEIGHTS_IN_A_RUN // math.prod(m)) for n, *m in shapes)
        return max(1, min(fitting, default=1))

    def holds_experts(self, name: str) -> bool:
        layer = self.layers.get(name.removesuffix(".weight"))
        return layer is not None and layer.kind == "experts"

    def precisions_in(self, stored: Weights) -> dict[str, Precision]:
        """The layers that these arrays hold packed."""
        paths = (name.removesuffix(".scales") for name in stored if name.endswith(".scales"))
        return {
            path: precision_of(stored, path, self.layers[path].shape[-1])
            for path in paths
            if path in self.layers
        }

    def _watch_layer(self, path: str, module: nn.Module) -> Layer:
        kind: Literal["linear", "table", "experts", "other"] = "other"
        methods = {"__call__": "other"}
        if isinstance(module, nn.Linear):
            kind, methods = "linear", {"__call__": "linear"}
        elif isinstance(module, nn.Embedding):
            kind, methods = "table", {"__call__": "lookup", "as_linear": "linear"}
        elif any(kind.__name__ == "SwitchLinear" for kind in type(module).__mro__):  # mlx-vlm's too
            kind, methods = "experts", {"__call__": "experts"}
        for method, role in methods.items():
            hooks.intercept(module, method, self._dispatch, (role, path))
        hooks.watch_weight(module, functools.partial(self._weight_read, path))
        return Layer(kind, module["weight"].shape, self.part_of(path))

    def _dispatch(
        self, key: tuple[str, Any], forward: Callable[..., Any], *args: Any, **kw: Any
    ) -> Any:
        (role, name), call = key, self._call
        if role == "block" and call is not None:
            return call.block(name, forward, *args, **kw)
        if isinstance(call, DataflowProbe):
            watched = (
                forward if role == "mixture" else functools.partial(call.layer, role, name, forward)
            )
            return watched(*args, **kw)
        if role == "lookup" and call is not None:
            return call.lookup(name, self.layers[name].shape[-1], forward, *args)
        if role in ("linear", "experts", "mixture") and call is not None:
            return getattr(call, role)(name, forward, *args, **kw)
        return forward(*args, **kw)

    def _weight_read(self, path: str) -> None:
        if isinstance(self._call, DataflowProbe):
            self._call.weight_read(path)

    @contextlib.contextmanager
    def _running(self, call: Call | DataflowProbe | None, weights: Weights) -> Iterator[None]:
        slots = [self._slots[name] for name in weights]
        absent = [owner[key] for owner, key in slots]
        self._call = call
        try:
            for (owner, key), (name, weight) in zip(slots, weights.items(), strict=True):
                owner[key] = weight.reshape(self.shapes[name])  # methods see stacks as matrices
            yield
        finally:
            self._call = None
            for module, key in self._derived:
                setattr(module, key, None)
            for (owner, key), placeholder in zip(slots, absent, strict=True):
                owner[key] = placeholder


def _run_of(stored: Weights, path: str, width: int, run: range, in_float32: bool) -> mx.array:
    return rows_of(stored, path, width, slice(run.start, run.stop), in_float32)
