"""A quantization job: one pass over the source, which makes one checkpoint or several.

Every rank runs this. The windows of text go through the model as streams: the source's, and one
for each output through the blocks that it has quantized so far.
"""

import functools
import math
from collections import deque
from dataclasses import replace

import numpy as np

from distq.calibration.corpus import Corpus
from distq.cluster import Cluster
from distq.evaluate.baseline import Plain
from distq.evaluate.quality import summarize
from distq.evaluate.scores import score
from distq.events import BlockDone, Listener, Replayed
from distq.parallel import blocks, forwarding
from distq.parallel.blocks import Streams
from distq.parallel.weights import SharedModel
from distq.plan.precisions import Costs
from distq.run import resume
from distq.run.journal import Entry
from distq.run.output import Finished, Output
from distq.run.pace import Pace
from distq.run.timing import timed
from distq.stages import block, survey, tables, tuning
from distq.stages.context import Context
from distq.stages.targets import Targets, run_source
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream
from distq.tracing.tables import thinned
from distq.tracing.wiring import Tracer


def quantize(
    source: SharedModel,
    outputs: list[Output],
    text: Corpus,
    for_streams: Budget,
    for_caches: Budget,
    pace: Pace,
    report: Listener,
) -> list[Finished]:
    """Quantize every part for outputs that have the same text, basis and ranks."""
    cluster, recipes = source.cluster, [output.plan.recipe for output in outputs]
    windows = text.windows
    lead = functools.partial(_before_blocks, source, outputs, windows, for_streams, report)
    run, (original, tracer, quantized, plain) = blocks.share(
        lead, source, outputs, windows, for_streams, report
    )

    for index in run.blocks:
        with pace.block(run.stop - index, run.source.cluster) as share:
            targets = run_source(
                run.read(index, for_streams), original, tracer, recipes, for_caches
            )
            for number, output in enumerate(run.outputs):
                quantized[number] = _quantize_block(
                    targets, quantized[number], output, share, run.source.cluster
                )
            with timed("baseline"):
                plain = [one.advanced(targets.block) for one in plain]
        original, tracer = targets.after, targets.tracer
        del targets  # before the next block is read

    finished = []
    if run.stop == source.network.depth:
        original = original.with_outer(run.source.read(None))
        for output in run.outputs:
            finished.append(
                _after_blocks(original, quantized.pop(0), plain, output, text, run.source.cluster)
            )
    return cluster.lead(finished.copy)


def _before_blocks(
    source: SharedModel,
    outputs: list[Output],
    windows: np.ndarray,
    budget: Budget,
    report: Listener,
) -> tuple[list[Output], Streams]:
    """Survey the source, choose precisions and quantize the embeddings. Only leaders do this."""
    plan, network = outputs[0].plan, source.network
    source = source.on(cluster := source.cluster if plan.sharing.layout.leaders > 1 else Cluster())
    outer = source.read(None, resume.source_check(outputs, "embeddings", source))
    original = plan.stream(network, outer, windows, cluster, budget)

    unsurveyed = [one for one in outputs if cluster.lead(functools.partial(survey.is_due, one))]
    at_head, costs = (
        survey.survey(source, original, unsurveyed, report) if unsurveyed else (None, {})
    )
    outputs, quantized = [_allocated(output, costs, source) for output in outputs], []
    for output in outputs:
        if (entry := resume.recall(output.journal, "embeddings", cluster)) is None:
            if at_head is None and output.plan.calibrated_head(network) == "table":
                (at_head,) = deque(survey.forwards(source, original, output.plan, report), 1)
            entry = tables.embeddings(outer, at_head, Context.of(output, None, network, cluster))
            entry = resume.record(output.journal, "embeddings", entry, cluster)
        quantized.append(original.with_outer(thinned(entry.arrays, network, windows)))
    plain = []
    if not plan.sharing.layout.by_blocks:
        plain = forwarding.baselines(source, outputs, original, windows)
    elif cluster.rank == 0:
        whole = plan.stream(network, outer, windows, Cluster(), budget)
        plain = forwarding.baselines(source, outputs, whole, windows)
    original = original.with_outer(thinned(outer, network, windows))
    probe = Tracer.probe_of(network, original.outer, windows[0], cluster)
    tracer = Tracer(probe, plan.recipe, cluster, plan.precisions.dtypes)
    return outputs, Streams(original, tracer, quantized, plain)


def _allocated(output: Output, costs: Costs, source: SharedModel) -> Output:
    """Return the output with the precisions that spend its size best, unless it is uniform."""
    plan, cluster = output.plan, source.cluster
    if not plan.work.allocates:
        return output

    def chosen() -> Entry:
        layers = cluster.lead(lambda: plan.precisions.choose(plan.target, costs, source.network))
        return Entry(facts={path: [one.bits, one.group_size] for path, one in layers.items()})

    choices = resume.once(output.journal, "plan", chosen, cluster).facts
    return replace(output, plan=plan.with_choices(choices, output.report))


def _quantize_block(
    targets: Targets, stream: Stream, output: Output, share: float, cluster: Cluster
) -> Stream:
    """Quantize a block, or take it from the journal. Returns the output's stream after it.

    share: of the planned gradient steps.
    """
    plan, journal, index, cached = output.plan, output.journal, targets.before.index, None
    if index in plan.sharing.layout.cuts:  # a run of blocks starts from the source's stream
        stream = targets.before.with_outer(stream.outer)
    if entry := resume.recall(journal, f"block-{index}", cluster):
        output.report(Replayed(index))
    else:
        recipe = replace(plan.recipe, tesseraq_steps=math.ceil(share * plan.recipe.tesseraq_steps))
        context = replace(Context.of(output, index, stream.network, cluster), recipe=recipe)
        entering = targets.before if plan.recipe.follows_source else stream
        result = block.calibrate(targets, entering, survey.fishers(output, index, cluster), context)
        result = tuning.with_tesseraq(result)
        entry = resume.record(journal, f"block-{index}", own := result.entry(), cluster)
        cached = result.cached if entry is own and entering is stream else None
        del result, own
        output.report(BlockDone(index, **entry.facts))
    with timed("advancing"):
        stream = stream.only(plan.held_out) if plan.recipe.follows_source else stream
        return stream.advanced(stream.network.load(entry.arrays), cached)


def _after_blocks(
    original: Stream,
    stream: Stream,
    plain: list[Plain],
    output: Output,
    text: Corpus,
    cluster: Cluster,
) -> Finished:
    """Quantize an untied head, and score the whole model on the held-out windows."""
    plan, journal, network, windows = output.plan, output.journal, original.network, text.windows
    stream = stream.with_outer(resume.load(journal, "embeddings", cluster).arrays)
    entering = original.with_outer(stream.outer) if plan.recipe.follows_source else stream
    context = Context.of(output, None, network, cluster)
    parts = [f"block-{index}" for index in range(network.depth)]
    outer = resume.once(
        journal, "head", lambda: tables.head(original, entering, context), cluster
    ).arrays
    with timed("head"):
        # Otherwise the stream has passed the blocks just as the checkpoint will run them.
        if plan.sharing.layout.cuts or plan.precisions.dtype == "float16":
            stream = plan.stream(network, outer, windows, cluster, stream.budget)
            stream = stream.only(plan.held_out).running_in(plan.precisions.dtypes)
            for name in parts:
                stream = stream.advanced(network.load(resume.load(journal, name, cluster).arrays))
        teacher, held_out, baseline = original.only(plan.held_out), text.part(plan.held_out), None
        scores = score(teacher, stream.only(plan.held_out).with_outer(outer), windows, cluster)
    for one in (one for one in plain if one.bits == plan.baseline_bits):
        with timed("baseline"):
            theirs = score(teacher, one.with_tables(original.outer), windows, cluster)
        stored = plan.precisions.dtype, plan.precisions.carried_bytes
        baseline = one.scored(summarize(theirs, held_out.kinds, text.turns), *stored)
    quality = summarize(scores, held_out.kinds, text.turns)
    return Finished(plan, [*parts, "head"], quality, baseline, scores)
