"""What a block's layers see in the quantized stream, one set after another."""

from collections.abc import Callable, Iterator

import mlx.core as mx

from distq.methods.statistics import Observation
from distq.models.anatomy import InputSet
from distq.models.call import Steer, Trace
from distq.models.experts import Loaded, by_expert
from distq.models.shelf import Shelf
from distq.models.streams import Stream
from distq.models.trees import hidden
from distq.stages.context import Context
from distq.stages.targets import Targets, by_token, residual, token_weights

_FIRST_TOKEN_WEIGHT = 32


class BlockObserver:
    """Each pass takes up where the last one stopped, so together they cost one forward pass."""

    def __init__(self, context: Context, targets: Targets, quantized: Stream) -> None:
        self._context, self._targets, self._quantized = context, targets, quantized
        self._memo = Shelf(context.memos)

    def known(self, window: int) -> Steer:
        """What holds for as long as the sets seen so far keep their weights."""
        inputs, outputs = self._memo.get(window, ({}, {}))
        return Steer(inputs=inputs, outputs=outputs)

    def forget_input(self, one: InputSet) -> None:
        """Its producer has absorbed a scale."""
        assert one.fold is not None
        for window, (_, outputs) in list(self._memo.items()):
            kept = {path: output for path, output in outputs.items() if path != one.fold.producer}
            self._memo.offer(window, ({}, kept))

    def watch(
        self, one: InputSet, load: Callable[[], Loaded], windows: range
    ) -> Iterator[Observation]:
        """load: the block's weights, final for the sets before this one."""
        targets, path = self._targets, one.linears[0]
        weights, source = load(), targets.block.load()
        earlier = targets.sets[: targets.sets.index(one)]
        for window in filter(self._context.cluster.owns, windows):
            trace = self._trace(one, weights, window)
            inputs, wanted = trace.inputs[path], None
            self._remember(window, trace, earlier, dict.fromkeys(one.linears, inputs))
            if self._context.recipe.correction:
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
        self, one: InputSet, weights: Loaded, experts: range
    ) -> Iterator[tuple[int, Observation]]:
        """The tokens that reach some experts. The source routes otherwise, so none is corrected."""
        path = one.linears[0]
        earlier = self._targets.sets[: self._targets.sets.index(one)]
        for window in filter(self._context.cluster.owns, self._context.train):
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
        known, path = self.known(window), one.linears[0]
        steer = Steer(inputs=known.inputs, outputs=known.outputs, until=path, experts=experts)
        return self._quantized.trace(weights, window, steer)

    def _remember(
        self, window: int, trace: Trace, earlier: list[InputSet], inputs: dict[str, mx.array]
    ) -> None:
        """Keep this set's input, and the outputs that end a branch of the block."""
        width = hidden(self._targets.after.states[window]).shape[-1]
        lone = (one.linears[0] for one in earlier if len(one.linears) == 1 and not one.routed)
        outputs = {p: trace.outputs[p] for p in lone if trace.outputs[p].shape[-1] == width}
        if self._memo.offer(window, (inputs, outputs)):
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
