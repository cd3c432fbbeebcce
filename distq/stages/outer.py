"""Quantize what lies outside the blocks: embeddings before them, and the head after."""

from collections.abc import Callable, Iterable, Iterator

import mlx.core as mx

from distq.checkpoint.journal import Entry
from distq.methods import statistics
from distq.methods.descent import in_groups
from distq.methods.draft import Draft, Weights, to_float32
from distq.methods.grid import Rounded
from distq.methods.rounding import WEIGHTS_AT_ONCE, Linear
from distq.methods.statistics import Observation
from distq.models.call import Steer
from distq.models.streams import Stream
from distq.stages.context import Context
from distq.stages.survey import Survey
from distq.stages.targets import by_token


def quantize_embeddings(context: Context, source: Stream, survey: Survey) -> Entry:
    """The outer arrays, packed but for an untied head, which waits for its inputs."""
    plain, stored = context.split_precise(context.network.expand(source.outer))
    for path in context.precisions(None):
        if path != context.plan.head or context.calibrated_head is None:
            stored |= _in_runs(context, path, source.outer[f"{path}.weight"], lambda _: None)
        elif context.calibrated_head.kind == "table":
            stored |= _calibrated_head(context, source.outer, survey.ends(), None)
    rest = {name: weight for name, weight in plain.items() if name not in stored}
    return Entry(stored | context.pack(Draft({}, rest)))


def quantize_head(context: Context, source: Stream, quantized: Stream) -> Entry:
    """The outer arrays, all packed. The streams have passed every block."""
    if context.calibrated_head is None or context.calibrated_head.kind == "table":
        return Entry(quantized.outer)
    wanted = source if context.recipe.correction else None
    return Entry(quantized.outer | _calibrated_head(context, source.outer, quantized, wanted))


def _calibrated_head(
    context: Context, outer: Weights, entering: Stream, wanted: Stream | None
) -> Weights:
    head = str(context.plan.head)
    weight, precision = outer[f"{head}.weight"], context.plan.precisions[head]

    def seen(windows: range) -> Iterator[Observation]:
        return _at_head(head, entering, wanted, entering.only(windows).tokens)

    train = statistics.collect(seen(context.train), weight.shape[1], context.cluster)
    rounder, factors = context.rounder(head), None
    with context.falling_back(head):
        factors = rounder.factors(train)

    def round_run(rows: mx.array) -> Rounded | None:
        if factors is None:
            return None
        # Run anew for each run of rows: a norm costs little, and its outputs would fill memory.
        held_out = seen(context.held_out) if wanted else None
        linears = [Linear(rows, precision)]
        return rounder.round_linears(linears, train, held_out, None, factors)[0][0]

    return _in_runs(context, head, weight, round_run)


def _in_runs(
    context: Context, path: str, weight: mx.array, round_run: Callable[[mx.array], Rounded | None]
) -> Weights:
    """A table can be far larger than a block, so it is never whole in float32.

    Rows for which `round_run` gives None are rounded without statistics.
    """
    rows, runs, precision = weight.flatten(0, -2), [], {path: context.plan.precisions[path]}
    for run in in_groups(len(rows), max(1, WEIGHTS_AT_ONCE // rows.shape[1])):
        part = to_float32(rows[run.start : run.stop])
        rounded = round_run(part)
        draft = Draft({path: rounded}, {}) if rounded else Draft({}, {f"{path}.weight": part})
        runs.append(context.pack(context.round_the_rest(draft, precision, context.recipe)))
    packed = {
        name: mx.concatenate([run[name] for run in runs]).reshape(*weight.shape[:-1], -1)
        for name in runs[0]
    }
    mx.eval(packed)
    return packed


def _at_head(
    head: str, entering: Stream, wanted: Stream | None, windows: Iterable[int]
) -> Iterator[Observation]:
    def inputs_of(stream: Stream, window: int) -> mx.array:
        return by_token(stream.trace({}, window, Steer(until=head)).inputs[head])

    for window in windows:
        inputs, theirs = inputs_of(entering, window), inputs_of(wanted, window) if wanted else None
        yield Observation(inputs, theirs, mx.ones((len(inputs), 1)))
