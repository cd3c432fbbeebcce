"""Quantize the embeddings and the head, a run of rows at a time: each can outweigh a block."""

from collections.abc import Callable, Iterator

import mlx.core as mx

from distq.methods.grid import Rounded
from distq.methods.hessians import Observation
from distq.methods.rounding import WEIGHTS_AT_ONCE, Linear
from distq.methods.weights import Unpacked, Weights, in_groups, to_float32
from distq.run.journal import Entry
from distq.run.timing import timed
from distq.stages import rows, sums_over_ranks
from distq.stages.context import Context
from distq.stages.targets import by_token
from distq.tracing.call import Steer
from distq.tracing.streams import Batch, Stream


@timed("embeddings")
def embeddings(outer: Weights, at_head: Stream | None, context: Context) -> Entry:
    """All that lies outside the blocks, but for an untied head, which waits for its inputs.

    at_head: the source's stream after the blocks, for a tied table that is calibrated as the head.
    """
    calibrated = context.plan.calibrated_head(context.network)
    stored = context.split_fixed(context.network.expand(outer))[1]
    for path in context.layers:
        weight = outer[f"{path}.weight"]
        if path != context.plan.precisions.head or not calibrated:
            stored |= _in_runs(path, weight, lambda _: None, context)
        elif calibrated == "table":
            assert at_head is not None
            # `with_outer` expands the table anew, so that it does not outlive this call.
            stored |= _calibrated(path, weight, at_head.with_outer(outer), None, context)
    rest = {name: array for name, array in outer.items() if name not in stored}
    return Entry(stored | context.pack(Unpacked({}, rest)))


@timed("embeddings")
def head(original: Stream, quantized: Stream, context: Context) -> Entry:
    """All that lies outside the blocks, now with an untied head. Both streams have reached it."""
    if context.plan.calibrated_head(context.network) != "linear":
        return Entry(quantized.outer)
    path = str(context.plan.precisions.head)
    target = original if context.recipe.correction else None
    packed = _calibrated(path, original.outer[f"{path}.weight"], quantized, target, context)
    return Entry(quantized.outer | packed)


def _calibrated(
    path: str, weight: mx.array, entering: Stream, target: Stream | None, context: Context
) -> Weights:
    """The head, packed. target: the stream whose logits it should give, if that is another."""

    def inputs_of(stream: Stream, batch: Batch) -> mx.array:
        return by_token(stream.trace({}, batch, Steer(until=path)).inputs[path])

    def seen(windows: range) -> Iterator[Observation]:
        for batch in entering.only(windows).batches:
            inputs = inputs_of(entering, batch)
            wanted = inputs_of(target, batch) if target else None
            yield Observation(inputs, wanted, mx.ones((len(inputs), 1)))

    train = sums_over_ranks.statistics(seen(context.plan.train), weight.shape[1], context.cluster)
    factors = None
    with context.falling_back(path):
        factors = context.factorised(path, train.hessian if train else None)

    def round_run(run: mx.array) -> Rounded | None:
        if factors is None:
            return None
        # The held-out inputs are made anew for each run: that costs little, and they are large.
        linears, held_out = [Linear(run, context.layers[path])], seen(context.plan.held_out)
        aims = rows.corrected(linears, train, factors, held_out, context) if target else None
        return rows.calibrated(rows.share_of(linears, context, aims), linears, factors, context)[0]

    return _in_runs(path, weight, round_run, context)


def _in_runs(
    path: str, weight: mx.array, round_run: Callable[[mx.array], Rounded | None], context: Context
) -> Weights:
    """A table, packed. Rows for which `round_run` gives None are rounded without a Hessian."""
    matrix, runs = weight.flatten(0, -2), []
    for run in in_groups(len(matrix), max(1, WEIGHTS_AT_ONCE // matrix.shape[1])):
        part = to_float32(matrix[run.start : run.stop])
        rounded = round_run(part)
        done = Unpacked({path: rounded}, {}) if rounded else Unpacked({}, {f"{path}.weight": part})
        runs.append(context.pack(rows.round_the_rest(done, context)))
    packed = {
        name: mx.concatenate([run[name] for run in runs]).reshape(*weight.shape[:-1], -1)
        for name in runs[0]
    }
    mx.eval(packed)
    return packed
