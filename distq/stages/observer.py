"""What a block's layers see in the quantized stream, one set after another."""

from collections.abc import Callable, Iterator

import mlx.core as mx

from distq.methods.statistics import Observation
from distq.methods.weights import Weights
from distq.stages.targets import Targets, by_token, residual, token_weights
from distq.tracing.anatomy import InputSet
from distq.tracing.call import Steer, Trace
from distq.tracing.experts import Loaded, by_expert
from distq.tracing.spill import SpillMap
from distq.tracing.streams import Bundle, Stream

_FIRST_TOKEN_WEIGHT = 32


class BlockObserver:
    """Each pass takes up where the last one stopped, so together they cost one forward pass."""

    def __init__(self, targets: Targets, quantized: Stream, corrects: bool) -> None:
        self._targets, self._quantized, self._corrects = targets, quantized, corrects
        self._cache = SpillMap(targets.landmarks.budget)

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
        self, one: InputSet, load: Callable[[], Loaded], windows: range
    ) -> Iterator[Observation]:
        """load: the block's weights, final for the sets before this one."""
        targets, path = self._targets, one.linears[0]
        weights, source = load(), targets.block.load()
        earlier = targets.sets[: targets.sets.index(one)]
        for bundle in self._quantized.only(windows).bundles:
            trace, after = self._trace(one, weights, bundle), targets.after.hidden(bundle)
            inputs, wanted = trace.inputs[path], None
            kept = _branch_ends(trace, earlier, after.shape[-1])
            if self._corrects:
                wanted = targets.landmark(source, bundle, one)
                if one.writes_residual:
                    # It should also make up for what the residual has lost so far.
                    lost = residual(trace, [s for s in earlier if s.writes_residual])
                    bias = weights.get(f"{path}.bias")
                    wanted = wanted - (lost + bias if isinstance(bias, mx.array) else lost)
                wanted = by_token(wanted)
            del trace  # or all that the block computes would stay in memory
            self._remember(bundle, dict.fromkeys(one.linears, inputs), kept)
            inputs = by_token(inputs)
            counts = _token_weights(one, after, len(bundle), len(inputs))
            yield Observation(inputs, wanted, counts, one.writes_residual)

    def watch_experts(
        self, one: InputSet, weights: Loaded, windows: range, experts: range
    ) -> Iterator[tuple[mx.array, list[int]]]:
        """Inputs sorted by expert, and where each expert's begin. Only those of `experts` hold.

        The source routes otherwise, so none is corrected.
        """
        path, sets = one.linears[0], self._targets.sets
        # With some experts left out, only what comes before all experts is complete.
        earlier = sets[: next(i for i, s in enumerate(sets) if s.routed)]
        count = self._quantized.network.layers[path].shape[0]
        for bundle in self._quantized.only(windows).bundles:
            trace = self._trace(one, weights, bundle, experts)
            width = self._targets.after.hidden(bundle[:1]).shape[-1]
            inputs, routes = trace.inputs[path], trace.routes[path]
            kept = _branch_ends(trace, earlier, width)
            del trace
            self._remember(bundle, {}, kept)
            yield by_expert(inputs, routes, count)[:2]

    def _trace(
        self, one: InputSet, weights: Loaded, bundle: Bundle, experts: range | None = None
    ) -> Trace:
        cached, path = self.cached(bundle), one.linears[0]
        steer = Steer(inputs=cached.inputs, outputs=cached.outputs, until=path, experts=experts)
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
    # Every later token attends to the first, so its keys and values count many times.
    weights = weights.reshape(windows, -1)
    first = _FIRST_TOKEN_WEIGHT * weights.mean(1, keepdims=True)
    return mx.concatenate([first, weights[:, 1:]], axis=1).reshape(-1, 1)
