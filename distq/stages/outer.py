"""Quantize what lies outside the blocks: embeddings before them, and the head after."""

from collections.abc import Iterable, Iterator

import mlx.core as mx

from distq.checkpoint.journal import Entry
from distq.checkpoint.packing import pack
from distq.methods import statistics
from distq.methods.draft import Draft, Weights, to_float32
from distq.methods.rounding import Linear
from distq.methods.statistics import Observation
from distq.models.anatomy import Anatomist
from distq.models.call import Steer
from distq.models.streams import Stream
from distq.stages.calibrate import Calibration
from distq.stages.context import Context
from distq.stages.survey import Survey
from distq.stages.targets import by_token

_WEIGHTS_AT_ONCE = 2**24


def quantize_embeddings(context: Context, source: Stream, survey: Survey) -> Entry:
    """The outer arrays, packed but for an untied head, which waits for its inputs."""
    precisions, head = context.precisions(None), str(context.plan.head)
    if _head_is(context, "linear"):
        del precisions[head]
    plain, stored = context.split_precise(context.network.expand(source.outer))
    if _head_is(context, "table"):
        ends = survey.ends()
        table = Linear(to_float32(source.outer[f"{head}.weight"]), precisions[head])
        seen = _at_head(head, ends, None, ends.tokens)
        inputs = statistics.collect(seen, table.weight.shape[1], context.cluster)
        with context.falling_back(head):
            (rounded,), _ = context.rounder(head).round_linears([table], inputs, None, None)
            stored |= context.pack(Draft({head: rounded}, {}))
    for path in precisions:
        if f"{path}.weight" not in stored:
            stored |= _round_in_runs(context, path, source.outer[f"{path}.weight"])
    rest = {name: weight for name, weight in plain.items() if name not in stored}
    return Entry(stored | context.pack(Draft({}, rest)))


def _round_in_runs(context: Context, path: str, weight: mx.array) -> Weights:
    """A table can be far larger than a block, so it is never whole in float32."""
    rows, step, runs = weight.flatten(0, -2), max(1, _WEIGHTS_AT_ONCE // weight.shape[-1]), []
    precision = {path: context.plan.precisions[path]}
    for start in range(0, len(rows), step):
        draft = Draft({}, {f"{path}.weight": to_float32(rows[start : start + step])})
        runs.append(
            pack(context.round_the_rest(draft, precision, context.recipe), {}, context.dtype)
        )
    packed = {
        name: mx.concatenate([run[name] for run in runs]).reshape(*weight.shape[:-1], -1)
        for name in runs[0]
    }
    mx.eval(packed)
    return packed


def quantize_head(
    context: Context, anatomist: Anatomist, source: Stream, quantized: Stream
) -> Entry:
    """The outer arrays, all packed. The streams have passed every block."""
    if not _head_is(context, "linear"):
        return Entry(quantized.outer)
    head = str(context.plan.head)
    packed = context.network.precisions_in(quantized.outer)

    def unpacked() -> Weights:
        weights, _ = context.split_precise(context.network.expand(source.outer))
        return {n: w for n, w in weights.items() if n.removesuffix(".weight") not in packed}

    def watch(_one: object, _load: object, windows: range) -> Iterator[Observation]:
        wanted = source if context.recipe.correction else None
        return _at_head(head, quantized, wanted, filter(context.cluster.owns, windows))

    calibration = Calibration(context, unpacked, {})
    for one in anatomist.dissect(unpacked()):
        if head in one.linears:
            calibration.round_set(one, watch, {})
    precision = {head: context.plan.precisions[head]}
    draft = context.round_the_rest(calibration.finish(), precision, context.recipe)
    return Entry(quantized.outer | context.pack(draft))


def _at_head(
    head: str, quantized: Stream, source: Stream | None, windows: Iterable[int]
) -> Iterator[Observation]:
    def inputs_of(stream: Stream, window: int) -> mx.array:
        return by_token(stream.trace({}, window, Steer(until=head)).inputs[head])

    for window in windows:
        inputs, wanted = inputs_of(quantized, window), inputs_of(source, window) if source else None
        yield Observation(inputs, wanted, mx.ones((len(inputs), 1)))


def _head_is(context: Context, kind: str) -> bool:
    return context.calibrated_head is not None and context.calibrated_head.kind == kind
