"""What the source makes of each block: the outputs to match, and the loss against them."""

from dataclasses import dataclass

import mlx.core as mx

from distq.methods.output_fisher import weigh
from distq.methods.weights import Weights
from distq.run.timing import timed
from distq.settings import Recipe
from distq.stages.sums_over_ranks import Loss
from distq.tracing.call import PLAINLY, Steer, Trace
from distq.tracing.experts import Loaded
from distq.tracing.model import StoredBlock
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.streams import Batch, Cached, Stream
from distq.tracing.trees import hidden
from distq.tracing.wiring import InputSet, Tracer


@dataclass(frozen=True)
class Targets:
    """sets: the block's linears, by their input. before, after: the source's stream around it.

    saved: the source's activations inside it, by a batch's first window, as far as memory allows.
    tracer: ready for the next block.
    """

    block: StoredBlock
    sets: list[InputSet]
    before: Stream
    after: Stream
    saved: SpillMap
    tracer: Tracer

    def target_of(self, weights: Loaded, batch: Batch, of: InputSet) -> mx.array:
        """The source's input to a set, or its residual once the set has written to it."""
        path = of.linears[0]
        if (inside := self.saved.get(batch[0])) is not None:
            target: mx.array = inside[path]
            return target
        steer = (
            PLAINLY if of.writes_residual else Steer(until=of.place.mixture if of.place else path)
        )
        return _target_of(self.before.trace(weights, batch, steer), self.sets, of)

    def inputs(self, weights: Loaded, batch: Batch, path: str) -> mx.array:
        """The source's, at a linear."""
        if (inside := self.saved.get(batch[0])) is not None:
            inputs: mx.array = inside[f"into {path}"]
            return inputs
        return self.before.trace(weights, batch, Steer(until=path)).inputs[path]


@timed("source")
def run_source(
    block: StoredBlock, before: Stream, tracer: Tracer, recipes: list[Recipe], caches: Budget
) -> Targets:
    """Take the source's stream through a block, and save what any of the recipes will need."""
    weights = block.load()
    sets, tracer = tracer.next_block(weights)
    corrected = any(recipe.correction for recipe in recipes)
    followed = any(recipe.follows_source for recipe in recipes)
    targeted = [one for one in sets if corrected and _reads_tokens(one)]
    watched = [one.linears[0] for one in sets if followed and not one.routed]
    states, saved = SpillMap(before.budget), SpillMap(caches)
    for batch in before.batches:
        trace = before.trace(weights, batch)
        inside = {one.linears[0]: _target_of(trace, sets, one) for one in targeted}
        inside |= {f"into {path}": trace.inputs[path] for path in watched}
        result, kept = trace.result, inside if saved.offer(batch[0], inside) else {}
        del trace, inside  # or all that the block computes would stay in memory
        before.keep(result, batch, states, kept)
    return Targets(block, sets, before, before.arrived(states), saved, tracer)


@dataclass(frozen=True)
class Objective:
    """A block's loss: the quantized stream goes in, and the source's should come out.

    fisher: the output Fisher at the block's output, or None to count all channels alike.
    """

    entering: Stream
    target: Stream
    fisher: mx.array | None

    def loss(self, frozen: Loaded, cached: Cached | None = None) -> Loss:
        """frozen: the weights that are not being tuned or scored."""

        def of_batch(weights: Weights, batch: Batch) -> tuple[mx.array, int]:
            """The relative squared error of the output, summed over tokens, and their count."""
            steer = cached(batch) if cached else PLAINLY
            output = hidden(self.entering.trace({**frozen, **weights}, batch, steer).result)
            target = self.target.hidden(batch)
            return relative_error(output, target, self.fisher), len(by_token(target))

        return of_batch


def relative_error(output: mx.array, target: mx.array, fisher: mx.array | None) -> mx.array:
    """Squared, and summed over tokens. Past 1, a token's error counts by its logarithm.

    At 2 bits a stray token can set off the huge activation that is meant for a first token.
    Its error, in the hundreds, would outvote all other tokens on which stage to keep.
    """
    miss = by_token(output) - by_token(target)
    weighted = miss if fisher is None else weigh(miss, fisher)
    half = (miss * mx.stop_gradient(weighted * (token_weights(target) / miss.shape[-1]))).sum(-1)
    errors = mx.stop_gradient(half)
    excess = mx.maximum(errors, 1)
    # G is symmetric, so the gradient through `weighted` equals that through `miss`.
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
    """(tokens, width), in float32, whatever the passes run in."""
    return activations.reshape(-1, activations.shape[-1]).astype(mx.float32)


def _reads_tokens(one: InputSet) -> bool:
    return one.place.first if one.place else not one.routed


def _target_of(trace: Trace, sets: list[InputSet], of: InputSet) -> mx.array:
    if of.place:
        return trace.mixtures[of.place.mixture].inputs
    if not of.writes_residual:
        return trace.inputs[of.linears[0]]
    return residual(trace, [one for one in sets[: sets.index(of) + 1] if one.writes_residual])
