"""The coordinator. Every rank runs this; `cluster.lead` marks what rank 0 does alone."""

import contextlib
import dataclasses
import functools
from pathlib import Path

from distq.backend import device, kernels
from distq.checkpoint.runlog import RunLog
from distq.checkpoint.workspace import Workspace
from distq.cluster import Cluster
from distq.evaluate.quality import Quality
from distq.events import BlockDone, Event, Listener, Progress, Replayed
from distq.forecast.summary import Forecast
from distq.methods.descent import in_groups
from distq.models.folder import locate_source
from distq.settings import QuantizeSettings
from distq.stages import experts, outer, preflight
from distq.stages.claim import claim, start_log
from distq.stages.context import Context
from distq.stages.distill import distill
from distq.stages.planning import plan_job
from distq.stages.publish import publish
from distq.stages.report import QuantizeReport
from distq.stages.rounds import Round
from distq.stages.survey import Survey
from distq.stages.targets import SourceWalk


def dry_run(settings: QuantizeSettings, cluster: Cluster, listener: Listener) -> Forecast:
    return plan_job(
        settings, cluster.lead(lambda: locate_source(settings)), cluster, listener
    ).forecast


@kernels.own_traces()
def quantize(settings: QuantizeSettings, cluster: Cluster, listener: Listener) -> QuantizeReport:
    output = Path(settings.mlx_path).expanduser().resolve()
    log = RunLog(output)

    def report(event: Event) -> None:
        log(event)
        listener(event)

    def work(working: Cluster) -> QuantizeReport:
        context = preflight.prepare(settings, claimed, planned, workspace, working, report)
        start_log(settings, log, working)
        log.write(
            "plan",
            **dataclasses.asdict(planned.forecast) | {"layers": len(planned.forecast.layers)},
        )
        result = _run(context)
        sent, peaks = zip(
            *working.all_gather((working.sent_bytes, device.peak_bytes())), strict=True
        )
        log.write("usage", seconds=context.timed.read(), sent_bytes=sent, peak_bytes=peaks)
        log.write("end", **dataclasses.asdict(result) | {"blocks": len(result.blocks)})
        return result

    with contextlib.closing(Workspace(output)) as workspace, log.failures():
        claimed = cluster.lead(lambda: claim(settings, workspace, log, report))
        if claimed.finished is not None:
            return claimed.finished
        cluster.use_backend(settings.backend)
        planned = plan_job(settings, claimed.folder, cluster, report)
        return cluster.within(planned.layout.ranks, work)


def _run(context: Context) -> QuantizeReport:
    context, parts, quality, blocks = _quantize_parts(context)
    with context.timed("files"):
        return context.cluster.lead(lambda: publish(context, parts, quality, blocks))


def _quantize_parts(context: Context) -> tuple[Context, list[str], Quality, list[BlockDone]]:
    """Apart from `publish`, so that streams and tables are gone before shards fill memory."""
    ledger, depth = context.ledger, context.network.depth
    with context.timed("files"):
        start = context.begin(context.source.read(None))
    survey = Survey(context, start)
    context = survey.settled()
    with context.timed("embeddings"):
        tables, _ = ledger.step(
            "embeddings", lambda: outer.quantize_embeddings(context, start, survey)
        )
    survey.grams(0)  # runs the survey now, so that it is not timed as part of a block
    source, quantized = SourceWalk(context, start), start.with_outer(tables.arrays)

    blocks = []
    for indices in in_groups(depth, context.layout.blocks_at_once):
        work = Round(context, indices, source, quantized, survey)
        for index in indices:
            context.report(Progress("Blocks", index, depth))
            block, recalled = ledger.step(f"block-{index}", functools.partial(work.entry, index))
            blocks.append(BlockDone(index, **block.facts))
            context.report(Replayed(index) if recalled else blocks[-1])
            quantized = work.advance(quantized, block)
        del work, block
        source.catch_up(indices.stop)
    context.report(Progress("Blocks", depth, depth))
    experts.report_coverage(blocks, context.report)

    with context.timed("embeddings"):
        head, _ = ledger.step(
            "head", lambda: outer.quantize_head(context, source.stream, quantized)
        )
    parts = [*(f"block-{index}" for index in range(depth)), "head"]
    parts, quality = distill(context, parts, source.stream, quantized.with_outer(head.arrays))
    return context, parts, quality, blocks
