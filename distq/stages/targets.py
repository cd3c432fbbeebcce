"""What the source makes of each block: the outputs to match, and the loss against them."""

from dataclasses import dataclass

import mlx.core as mx

from distq.methods.descent import WindowLoss
from distq.methods.sensitivity import weigh
from distq.methods.weights import Weights
from distq.run.timing import timed
from distq.settings import Recipe
from distq.tracing.anatomy import Anatomist, InputSet
from distq.tracing.call import PLAINLY, Steer, Trace
from distq.tracing.experts import Loaded
from distq.tracing.model import StoredBlock, TracedModel
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.streams import Cached, Stream
from distq.tracing.trees import arrays_of, hidden


@dataclass(frozen=True)
class Targets:
    """before, after: the source stream on either side of the block.

    landmarks: by window, those that there was room for. The rest are recomputed identically.
    """

    block: StoredBlock
    sets: list[InputSet]
    before: Stream
    after: Stream
    landmarks: SpillMap

    def landmark(self, weights: Loaded, window: int, of: InputSet) -> mx.array:
        """The source's input to a set, or its residual once the set has written to it."""
        path = of.linears[0]
        if (kept := self.landmarks.get(window)) is not None:
            landmark: mx.array = kept[path]
            return landmark
        steer = PLAINLY if of.writes_residual else Steer(until=path)
        return _landmark(self.before.trace(weights, window, steer), self.sets, of)


@timed("source")
def run_source(
    source: TracedModel, before: Stream, anatomist: Anatomist, recipe: Recipe, caches: Budget
) -> Targets:
    """Read the next block, find how it is wired, and take the source's stream through it."""
    block = source.read_block(before.index, before.budget)
    weights = block.load()
    sets = anatomist.next_block(weights)
    marked = [one for one in sets if recipe.correction and not one.routed]
    states, landmarks = SpillMap(before.budget), SpillMap(caches)
    for window in before.tokens:
        trace = before.trace(weights, window)
        marks = {one.linears[0]: _landmark(trace, sets, one) for one in marked}
        mx.eval(arrays_of(trace.result), marks if landmarks.offer(window, marks) else [])
        states.put(window, trace.result)
    return Targets(block, sets, before, before.arrived(states), landmarks)


@dataclass(frozen=True)
class Objective:
    """A block's loss: the quantized stream goes in, and the source's should come out.

    gram: the sensitivity at the block's output, or None to count all channels alike.
    """

    entering: Stream
    wanted: Stream
    gram: mx.array | None

    def loss(self, frozen: Loaded, cached: Cached | None = None) -> WindowLoss:
        """frozen: the weights that are not being tuned or scored."""

        def of_window(weights: Weights, window: int) -> tuple[mx.array, int]:
            """The relative squared error of the output, summed over tokens, and their count."""
            steer = cached(window) if cached else PLAINLY
            output = hidden(self.entering.trace({**frozen, **weights}, window, steer).result)
            target = hidden(self.wanted.states[window])
            return relative_error(output, target, self.gram), len(by_token(target))

        return of_window


def relative_error(output: mx.array, target: mx.array, gram: mx.array | None) -> mx.array:
    """Squared, and summed over tokens. Past 1, a token's error counts by its logarithm.

    At 2 bits a stray token can set off the huge activation that is meant for a first token.
    Its error, in the hundreds, would outvote all other tokens on which stage to keep.
    """
    miss = by_token(output - target)
    felt = miss if gram is None else weigh(miss, gram)
    half = (miss * mx.stop_gradient(felt * (token_weights(target) / miss.shape[-1]))).sum(-1)
    errors = mx.stop_gradient(half)
    excess = mx.maximum(errors, 1)
    # G is symmetric, so the gradient through `felt` equals that through `miss`.
    return (mx.minimum(errors, 1) + mx.log(excess) + 2 * (half - errors) / excess).sum()


def token_weights(target: mx.array) -> mx.array:
    """(tokens, 1). Norms make errors relative, and huge first tokens would swamp the rest."""
    return 1 / (mx.square(by_token(target)).mean(-1, keepdims=True) + 1e-20)


def residual(trace: Trace, writers: list[InputSet]) -> mx.array:
    assert trace.entry is not None
    return sum((trace.outputs[writer.linears[0]] for writer in writers), trace.entry)


def by_token(activations: mx.array) -> mx.array:
    return activations.reshape(-1, activations.shape[-1])


def _landmark(trace: Trace, sets: list[InputSet], of: InputSet) -> mx.array:
    if not of.writes_residual:
        return trace.inputs[of.linears[0]]
    return residual(trace, [one for one in sets[: sets.index(of) + 1] if one.writes_residual])
