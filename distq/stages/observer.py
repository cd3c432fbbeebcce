"""What a block's layers see in the quantized stream, one set after another."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import mlx.core as mx

from distq.methods.expert_hessians import Gating, Routed
from distq.methods.hessians import Observation
from distq.methods.weights import Weights
from distq.settings import Recipe
from distq.stages.targets import Targets, by_token, residual, token_weights
from distq.tracing.call import Steer, Trace
from distq.tracing.experts import Loaded
from distq.tracing.mixtures import gates_of, slots_by_expert
from distq.tracing.spill import SpillMap
from distq.tracing.streams import Batch, Stream
from distq.tracing.trees import hidden
from distq.tracing.wiring import InputSet

_FIRST_TOKEN_WEIGHT = 32


class BlockObserver:
    """Caches each set's input, so that watching all the sets costs one forward pass."""

    def __init__(self, targets: Targets, quantized: Stream, recipe: Recipe) -> None:
        self._targets, self._quantized = targets, quantized
        self._corrects, self._follows_source = recipe.correction, recipe.follows_source
        self._cache = SpillMap(targets.saved.budget)
        self._misses = SpillMap(targets.saved.budget)

    def cached(self, batch: Batch) -> Steer:
        """The cached activations, which are valid while the sets seen so far keep their weights."""
        inputs, outputs = self._cache.get(batch[0], ({}, {}))
        return Steer(inputs=inputs, outputs=outputs)

    def forget_input(self, one: InputSet) -> None:
        """Drop a set's cached input, as the layer that makes it has absorbed AWQ's scales."""
        assert one.fold is not None
        for first, (_, outputs) in list(self._cache.items()):
            kept = {path: output for path, output in outputs.items() if path != one.fold.producer}
            self._cache.offer(first, ({}, kept))

    def watch(
        self, one: InputSet, load: Callable[[], Loaded], is_final: bool, windows: range
    ) -> Iterator[Observation]:
        """load: the block's weights. is_final: those of the sets before this one are final."""
        targets, path = self._targets, one.linears[0]
        source = targets.block.load()
        weights = {} if self._follows_source else load()
        earlier = targets.sets[: targets.sets.index(one)]
        for batch in self._quantized.only(windows).batches:
            after = targets.after.hidden(batch)
            if self._follows_source:
                inputs = by_token(targets.inputs(source, batch, path))
                yield _observation(one, len(batch), inputs, None, after)
                continue
            trace = self._trace(weights, batch, path)
            inputs, target = trace.inputs[path], None
            kept = _branch_ends(trace, earlier, after.shape[-1])
            if self._corrects:
                target = by_token(targets.target_of(source, batch, one))
                if one.gain is not None:
                    # It should also make up for what the residual has lost so far.
                    lost = by_token(residual(trace, [s for s in earlier if s.writes_residual]))
                    bias = weights.get(f"{path}.bias")
                    target = target - lost if one.gain == 1 else (target - lost) / one.gain
                    target = target - bias if isinstance(bias, mx.array) else target
            del trace  # or all that the block computes would stay in memory
            if is_final:
                self._remember(batch, dict.fromkeys(one.linears, inputs), kept)
            yield _observation(one, len(batch), by_token(inputs), target, after)

    def watch_mixture(
        self, one: InputSet, weights: Loaded, windows: range
    ) -> Iterator[Observation]:
        """What all of a mixture's experts read, as if they were one linear."""
        assert one.place is not None
        targets, path, source = self._targets, one.place.mixture, self._targets.block.load()
        for batch in self._quantized.only(windows).batches:
            inputs = by_token(self._before_experts(weights, batch, path).mixtures[path].inputs)
            target = by_token(targets.target_of(source, batch, one)) if self._corrects else None
            counts = _token_weights(one, targets.after.hidden(batch), len(batch), len(inputs))
            yield Observation(inputs, target, counts)

    def watch_experts(
        self, one: InputSet, weights: Loaded, windows: range, experts: range
    ) -> Iterator[Routed]:
        """The inputs of a layer of experts. Only those that go to `experts` are computed."""
        path, place = one.linears[0], one.place
        count = self._quantized.network.layers[path].shape[0]
        for batch in self._quantized.only(windows).batches:
            after, misses = self._targets.after.hidden(batch), None
            if (
                not (place and place.last and self._corrects)
                or (misses := self._misses.get(batch[0])) is not None
            ):
                trace = self._before_experts(weights, batch, path, experts)
            else:
                trace = self._before_experts(weights, batch, None)
                misses = by_token(after) - by_token(hidden(trace.result))
                if len(experts) < count and self._misses.offer(batch[0], misses):
                    mx.eval(misses)
            rows = by_token(trace.by_expert(path, trace.inputs[path]))
            edges = trace.sortings[path]().edges
            mixed = trace.mixtures[place.mixture] if place else None
            del trace
            if not (place and place.gated and mixed):
                yield Routed(rows, edges)
                continue
            run = functools.partial(self._quantized.trace, weights, batch)
            gates = gates_of(place.mixture, mixed, run, self.cached(batch))
            counts = _token_weights(one, after, len(batch), len(gates))
            yield Routed(rows, edges, Gating(slots_by_expert(mixed), gates, counts, misses))

    def _before_experts(
        self, weights: Loaded, batch: Batch, until: str | None, experts: range | None = None
    ) -> Trace:
        """Trace the block, and cache only what precedes its experts, as some may be skipped."""
        trace, sets = self._trace(weights, batch, until, experts), self._targets.sets
        earlier = sets[: next(i for i, one in enumerate(sets) if one.routed)]
        width = self._targets.after.hidden(batch[:1]).shape[-1]
        self._remember(batch, {}, _branch_ends(trace, earlier, width))
        return trace

    def _trace(
        self, weights: Loaded, batch: Batch, until: str | None, experts: range | None = None
    ) -> Trace:
        steer = replace(self.cached(batch), until=until, experts=experts)
        return self._quantized.trace(weights, batch, steer)

    def _remember(self, batch: Batch, inputs: Weights, outputs: Weights) -> None:
        if self._cache.offer(batch[0], (inputs, outputs)):
            mx.eval(inputs, outputs)


def _branch_ends(trace: Trace, earlier: list[InputSet], width: int) -> Weights:
    lone = (one.linears[0] for one in earlier if len(one.linears) == 1 and not one.routed)
    return {path: trace.outputs[path] for path in lone if trace.outputs[path].shape[-1] == width}


def _observation(
    one: InputSet, windows: int, inputs: mx.array, target: mx.array | None, after: mx.array
) -> Observation:
    weights = _token_weights(one, after, windows, len(inputs))
    if not one.writes_residual:
        return Observation(inputs, target, weights)
    # These layers write the first token's huge activation, and a small error in it moves the
    # attention of every later block. Ranks that take runs of blocks cannot make up for that.
    is_first = mx.arange(len(inputs))[:, None] % (len(inputs) // windows) == 0
    repeats = mx.where(is_first, _FIRST_TOKEN_WEIGHT, 1)
    return Observation(inputs, target, weights, target is not None, repeats)


def _token_weights(one: InputSet, after: mx.array, windows: int, rows: int) -> mx.array:
    weights = token_weights(after)
    if len(weights) != rows:  # a linear applied per head, say
        return weights.mean() * mx.ones((rows, 1))
    if one.writes_residual:
        return weights
    # Every later token attends to the first, so it counts many times. Its huge activation does
    # not pass a norm, but is in the inputs of the experts that write it.
    weights = weights.reshape(windows, -1)
    once = weights[:, :1] if one.place and one.place.last else weights.mean(1, keepdims=True)
    return mx.concatenate([_FIRST_TOKEN_WEIGHT * once, weights[:, 1:]], axis=1).reshape(-1, 1)
