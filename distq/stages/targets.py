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
from distq.tracing.model import StoredBlock
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.streams import Bundle, Cached, Stream
from distq.tracing.trees import hidden


@dataclass(frozen=True)
class Targets:
    """before, after: the source stream on either side of the block.

    landmarks: by a bundle's first window, where there was room. The rest are recomputed.
    """

    block: StoredBlock
    sets: list[InputSet]
    before: Stream
    after: Stream
    landmarks: SpillMap

    def landmark(self, weights: Loaded, bundle: Bundle, of: InputSet) -> mx.array:
        """The source's input to a set, or its residual once the set has written to it."""
        path = of.linears[0]
        if (kept := self.landmarks.get(bundle[0])) is not None:
            landmark: mx.array = kept[path]
            return landmark
        steer = (
            PLAINLY if of.writes_residual else Steer(until=of.place.mixture if of.place else path)
        )
        return _landmark(self.before.trace(weights, bundle, steer), self.sets, of)

    def inputs(self, weights: Loaded, bundle: Bundle, path: str) -> mx.array:
        """The source's, at a linear."""
        if (kept := self.landmarks.get(bundle[0])) is not None:
            inputs: mx.array = kept[f"into {path}"]
            return inputs
        return self.before.trace(weights, bundle, Steer(until=path)).inputs[path]


@timed("source")
def run_source(
    block: StoredBlock, before: Stream, anatomist: Anatomist, recipes: list[Recipe], caches: Budget
) -> Targets:
    """Find how the next block is wired, and take the source's stream through it."""
    weights = block.load()
    sets = anatomist.next_block(weights)
    corrected = any(recipe.correction for recipe in recipes)
    followed = any(recipe.follows_source for recipe in recipes)
    marked = [one for one in sets if corrected and _reads_tokens(one)]
    watched = [one.linears[0] for one in sets if followed and not one.routed]
    states, landmarks = SpillMap(before.budget), SpillMap(caches)
    for bundle in before.bundles:
        trace = before.trace(weights, bundle)
        marks = {one.linears[0]: _landmark(trace, sets, one) for one in marked}
        marks |= {f"into {path}": trace.inputs[path] for path in watched}
        result, kept = trace.result, marks if landmarks.offer(bundle[0], marks) else {}
        del trace, marks  # or all that the block computes would stay in memory
        before.keep(result, bundle, states, kept)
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

        def of_bundle(weights: Weights, bundle: Bundle) -> tuple[mx.array, int]:
            """The relative squared error of the output, summed over tokens, and their count."""
            steer = cached(bundle) if cached else PLAINLY
            output = hidden(self.entering.trace({**frozen, **weights}, bundle, steer).result)
            target = self.wanted.hidden(bundle)
            return relative_error(output, target, self.gram), len(by_token(target))

        return of_bundle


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
    added = ((trace.outputs[writer.linears[0]], writer.gain) for writer in writers)
    return sum(
        (output if gain == 1 else output * (gain or 0) for output, gain in added), trace.entry
    )


def by_token(activations: mx.array) -> mx.array:
    return activations.reshape(-1, activations.shape[-1])


def _reads_tokens(one: InputSet) -> bool:
    return one.place.first if one.place else not one.routed


def _landmark(trace: Trace, sets: list[InputSet], of: InputSet) -> mx.array:
    if of.place:
        return trace.mixtures[of.place.mixture].inputs
    if not of.writes_residual:
        return trace.inputs[of.linears[0]]
    return residual(trace, [one for one in sets[: sets.index(of) + 1] if one.writes_residual])
