"""What a block's layers see in the quantized stream, one set after another."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import mlx.core as mx

from distq.methods.routed import Gating, Routed
from distq.methods.statistics import Observation
from distq.methods.weights import Weights
from distq.settings import Recipe
from distq.stages.targets import Targets, by_token, residual, token_weights
from distq.tracing.anatomy import InputSet
from distq.tracing.call import Steer, Trace
from distq.tracing.experts import Loaded, by_expert
from distq.tracing.mixtures import gates_of, slots_by_expert
from distq.tracing.spill import SpillMap
from distq.tracing.streams import Bundle, Stream
from distq.tracing.trees import hidden

_FIRST_TOKEN_WEIGHT = 32


class BlockObserver:
    """Each pass takes up where the last one stopped, so together they cost one forward pass."""

    def __init__(self, targets: Targets, quantized: Stream, recipe: Recipe) -> None:
        self._targets, self._quantized = targets, quantized
        self._corrects, self._follows_source = recipe.correction, recipe.follows_source
        self._cache = SpillMap(targets.landmarks.budget)
        self._misses = SpillMap(targets.landmarks.budget)

    def cached(self, bundle: Bundle) -> Steer:
        """What holds for as long as the sets seen so far keep their weights."""
        inputs, outputs = self._cache.get(bundle[0], ({}, {}))
        return Steer(inputs=inputs, outputs=outputs)

    def forget_input(self, one: InputSet) -> None:
        """Its producer has absorbed a scale."""
        assert one.fold is not None
        for first, (_, outputs) in list(self._cache.items()):
            kept = {path: output for path, output in outputs.items() if path != one.fold.producer}
            self._cache.offer(first, ({}, kept))

    def watch(
        self, one: InputSet, load: Callable[[], Loaded], remembers: bool, windows: range
    ) -> Iterator[Observation]:
        """load: the block's weights. remembers: those of the sets before this one are final."""
        targets, path = self._targets, one.linears[0]
        source = targets.block.load()
        weights = {} if self._follows_source else load()
        earlier = targets.sets[: targets.sets.index(one)]
        for bundle in self._quantized.only(windows).bundles:
            after = targets.after.hidden(bundle)
            if self._follows_source:
                inputs = by_token(targets.inputs(source, bundle, path))
                yield Observation(
                    inputs, None, _token_weights(one, after, len(bundle), len(inputs))
                )
                continue
            trace = self._trace(weights, bundle, path)
            inputs, wanted = trace.inputs[path], None
            kept = _branch_ends(trace, earlier, after.shape[-1])
            if self._corrects:
                wanted = targets.landmark(source, bundle, one)
                if one.gain is not None:
                    # It should also make up for what the residual has lost so far.
                    lost = residual(trace, [s for s in earlier if s.writes_residual])
                    bias = weights.get(f"{path}.bias")
                    wanted = wanted - lost if one.gain == 1 else (wanted - lost) / one.gain
                    wanted = wanted - bias if isinstance(bias, mx.array) else wanted
                wanted = by_token(wanted)
            del trace  # or all that the block computes would stay in memory
            if remembers:
                self._remember(bundle, dict.fromkeys(one.linears, inputs), kept)
            inputs = by_token(inputs)
            counts = _token_weights(one, after, len(bundle), len(inputs))
            yield Observation(inputs, wanted, counts, one.writes_residual)

    def watch_mixture(
        self, one: InputSet, weights: Loaded, windows: range
    ) -> Iterator[Observation]:
        """What all of a mixture's experts read, as if they were one linear."""
        assert one.place is not None
        targets, path, source = self._targets, one.place.mixture, self._targets.block.load()
        for bundle in self._quantized.only(windows).bundles:
            inputs = by_token(self._before_experts(weights, bundle, path).mixtures[path].inputs)
            wanted = by_token(targets.landmark(source, bundle, one)) if self._corrects else None
            counts = _token_weights(one, targets.after.hidden(bundle), len(bundle), len(inputs))
            yield Observation(inputs, wanted, counts)

    def watch_experts(
        self, one: InputSet, weights: Loaded, windows: range, experts: range
    ) -> Iterator[Routed]:
        """Only the rows of `experts` hold."""
        path, place = one.linears[0], one.place
        count = self._quantized.network.layers[path].shape[0]
        for bundle in self._quantized.only(windows).bundles:
            after, misses = self._targets.after.hidden(bundle), None
            if (
                not (place and place.last and self._corrects)
                or (misses := self._misses.get(bundle[0])) is not None
            ):
                trace = self._before_experts(weights, bundle, path, experts)
            else:
                trace = self._before_experts(weights, bundle, None)
                misses = by_token(after - hidden(trace.result))
                if len(experts) < count and self._misses.offer(bundle[0], misses):
                    mx.eval(misses)
            rows, edges, _ = by_expert(trace.inputs[path], trace.routes[path], count)
            mixed = trace.mixtures[place.mixture] if place else None
            del trace
            if not (place and place.gated and mixed):
                yield Routed(rows, edges)
                continue
            run = functools.partial(self._quantized.trace, weights, bundle)
            gates = gates_of(place.mixture, mixed, run, self.cached(bundle))
            counts = _token_weights(one, after, len(bundle), len(gates))
            yield Routed(rows, edges, Gating(slots_by_expert(mixed), gates, counts, misses))

    def _before_experts(
        self, weights: Loaded, bundle: Bundle, until: str | None, experts: range | None = None
    ) -> Trace:
        """With some experts left out, only what comes before all experts is complete."""
        trace, sets = self._trace(weights, bundle, until, experts), self._targets.sets
        earlier = sets[: next(i for i, one in enumerate(sets) if one.routed)]
        width = self._targets.after.hidden(bundle[:1]).shape[-1]
        self._remember(bundle, {}, _branch_ends(trace, earlier, width))
        return trace

    def _trace(
        self, weights: Loaded, bundle: Bundle, until: str | None, experts: range | None = None
    ) -> Trace:
        steer = replace(self.cached(bundle), until=until, experts=experts)
        return self._quantized.trace(weights, bundle, steer)

    def _remember(self, bundle: Bundle, inputs: Weights, outputs: Weights) -> None:
        if self._cache.offer(bundle[0], (inputs, outputs)):
            mx.eval(inputs, outputs)


def _branch_ends(trace: Trace, earlier: list[InputSet], width: int) -> Weights:
    lone = (one.linears[0] for one in earlier if len(one.linears) == 1 and not one.routed)
    return {path: trace.outputs[path] for path in lone if trace.outputs[path].shape[-1] == width}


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
