"""What a block's layers see in the quantized stream, one set after another."""

from collections.abc import Callable, Iterator

import mlx.core as mx

from distq.methods.statistics import Observation
from distq.stages.targets import Targets, by_token, residual, token_weights
from distq.tracing.anatomy import InputSet
from distq.tracing.call import Steer, Trace
from distq.tracing.experts import Loaded, by_expert
from distq.tracing.spill import SpillMap
from distq.tracing.streams import Stream
from distq.tracing.trees import hidden

_FIRST_TOKEN_WEIGHT = 32


class BlockObserver:
    """Each pass takes up where the last one stopped, so together they cost one forward pass."""

    def __init__(self, targets: Targets, quantized: Stream, corrects: bool) -> None:
        self._targets, self._quantized, self._corrects = targets, quantized, corrects
        self._cache = SpillMap(targets.landmarks.budget)

    def cached(self, window: int) -> Steer:
        """What holds for as long as the sets seen so far keep their weights."""
        inputs, outputs = self._cache.get(window, ({}, {}))
        return Steer(inputs=inputs, outputs=outputs)

    def forget_input(self, one: InputSet) -> None:
        """Its producer has absorbed a scale."""
        assert one.fold is not None
        for window, (_, outputs) in list(self._cache.items()):
            kept = {path: output for path, output in outputs.items() if path != one.fold.producer}
            self._cache.offer(window, ({}, kept))

    def watch(
        self, one: InputSet, load: Callable[[], Loaded], windows: range
    ) -> Iterator[Observation]:
        """load: the block's weights, final for the sets before this one."""
        targets, path = self._targets, one.linears[0]
        weights, source = load(), targets.block.load()
        earlier = targets.sets[: targets.sets.index(one)]
        for window in self._quantized.only(windows).tokens:
            trace = self._trace(one, weights, window)
            inputs, wanted = trace.inputs[path], None
            self._remember(window, trace, earlier, dict.fromkeys(one.linears, inputs))
            if self._corrects:
                wanted = targets.landmark(source, window, one)
                if one.writes_residual:
                    # It should also make up for what the residual has lost so far.
                    lost = residual(trace, [s for s in earlier if s.writes_residual])
                    bias = weights.get(f"{path}.bias")
                    wanted = wanted - (lost + bias if isinstance(bias, mx.array) else lost)
                wanted = by_token(wanted)
            inputs = by_token(inputs)
            counts = self._token_weights(one, window, len(inputs))
            yield Observation(inputs, wanted, counts, one.writes_residual)

    def watch_experts(
        self, one: InputSet, weights: Loaded, windows: range, experts: range
    ) -> Iterator[tuple[int, Observation]]:
        """The tokens that reach some experts. The source routes otherwise, so none is corrected."""
        path = one.linears[0]
        earlier = self._targets.sets[: self._targets.sets.index(one)]
        for window in self._quantized.only(windows).tokens:
            trace = self._trace(one, weights, window, experts)
            # With some experts left out, only what comes before all experts is complete.
            first = next(i for i, s in enumerate([*earlier, one]) if s.routed)
            self._remember(window, trace, earlier[:first], {})
            for expert, rows in by_expert(trace.inputs[path], trace.routes[path])[0].items():
                if expert in experts:
                    yield expert, Observation(rows, None, _tempered(rows))

    def _trace(
        self, one: InputSet, weights: Loaded, window: int, experts: range | None = None
    ) -> Trace:
        cached, path = self.cached(window), one.linears[0]
        steer = Steer(inputs=cached.inputs, outputs=cached.outputs, until=path, experts=experts)
        return self._quantized.trace(weights, window, steer)

    def _remember(
        self, window: int, trace: Trace, earlier: list[InputSet], inputs: dict[str, mx.array]
    ) -> None:
        """Keep this set's input, and the outputs that end a branch of the block."""
        width = hidden(self._targets.after.states[window]).shape[-1]
        lone = (one.linears[0] for one in earlier if len(one.linears) == 1 and not one.routed)
        outputs = {p: trace.outputs[p] for p in lone if trace.outputs[p].shape[-1] == width}
        if self._cache.offer(window, (inputs, outputs)):
            mx.eval(inputs, outputs)

    def _token_weights(self, one: InputSet, window: int, rows: int) -> mx.array:
        weights = token_weights(hidden(self._targets.after.states[window]))
        if len(weights) != rows:  # a linear applied per head, say
            return weights.mean() * mx.ones((rows, 1))
        if one.writes_residual:
            return weights
        # Every later token attends to the first, so its keys and values count many times.
        return mx.concatenate([_FIRST_TOKEN_WEIGHT * weights.mean(0, keepdims=True), weights[1:]])


def _tempered(rows: mx.array) -> mx.array:
    """Rows sorted by expert do not tell their token, so their own size keeps huge ones down."""
    return mx.rsqrt(mx.square(rows).mean(-1, keepdims=True) + 1e-20)
