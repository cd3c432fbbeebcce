"""A quantization job, top to bottom. Every rank runs it; `cluster.lead` marks rank 0's own work.

Each step that does maths on the model is a file in `stages/`, and is imported here by its name.
A finished step is in the journal, so resuming is an `if` around it.
"""

import contextlib
from pathlib import Path

from distq.backend import device, kernels
from distq.calibration.corpus import Corpus
from distq.cluster import Cluster
from distq.evaluate import quality
from distq.evaluate.report import VerifyReport
from distq.evaluate.review import Reviewer
from distq.events import BlockDone, Listener, Progress, Replayed
from distq.plan import planning
from distq.plan.forecast import Forecast
from distq.plan.planning import Plan
from distq.run import fingerprint, start, timing, windows
from distq.run.journal import Journal
from distq.run.log import RunLog
from distq.run.publish import findings_of, publish
from distq.run.report import QuantizeReport
from distq.run.start import Start
from distq.run.workspace import Workspace
from distq.settings import QuantizeSettings
from distq.sources import misreadings
from distq.sources.folder import locate, locate_source
from distq.stages import (
    block,
    blocks_at_once,
    distill,
    embeddings,
    experts,
    head,
    survey,
    targets,
    tuning,
)
from distq.tracing.anatomy import Anatomist
from distq.tracing.model import TracedModel
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream


def dry_run(settings: QuantizeSettings, cluster: Cluster, report: Listener) -> Forecast:
    """The plan. Its caller checks the disks, so that it can show the plan even if one is full."""
    with device.limited(settings.memory_of(cluster.rank, cluster.size)):
        folder = cluster.lead(lambda: locate_source(settings))
        folder.remarks.extend(
            misreadings.check(settings.model, folder.config, settings.allow_misreading)
        )
        source = TracedModel(folder, settings.trust_remote_code, cluster)
        return planning.make_plan(settings, source, cluster, report).forecast


def quantize(
    settings: QuantizeSettings, cluster: Cluster, listener: Listener
) -> tuple[QuantizeReport, VerifyReport]:
    """Write the checkpoint, unless it is there already, and review it. It is kept either way."""
    output, trusted = Path(settings.mlx_path).expanduser().resolve(), settings.trust_remote_code
    with device.limited(settings.memory_of(cluster.rank, cluster.size)):
        with contextlib.closing(Workspace(output)) as workspace, RunLog(output, listener) as log:
            begun = cluster.lead(lambda: start.check(settings, workspace, log))
            reviewer = cluster.lead(
                lambda: Reviewer.prepare(settings, begun.folder, trusted, settings.asks_for_checks)
            )
            made = begun.finished or _run(settings, begun, workspace, cluster, log)
        findings = cluster.lead(lambda: findings_of(made, settings))
        reviewer = cluster.lead(lambda: reviewer.beside(begun.folder, listener))
        return made, cluster.lead(lambda: reviewer.review(findings, locate(str(output)), listener))


@kernels.own_traces()
def _run(
    settings: QuantizeSettings, begun: Start, workspace: Workspace, everyone: Cluster, log: RunLog
) -> QuantizeReport:
    settings = fingerprint.as_begun(settings, begun.job, begun.folder, log)
    source = TracedModel(begun.folder, settings.trust_remote_code, everyone)
    plan = planning.make_plan(settings, source, everyone, log)
    plan.forecast.require_disk_space()

    timing.take()
    journal = Journal(workspace, begun.root, everyone, log)
    text = None if settings.restart else journal.resume("text")
    corpus = windows.recalled(text) if text else windows.draw(settings, source, everyone, log)
    plan = planning.fitted(plan, settings, source, corpus.windows, everyone, log)
    windows.announce(corpus, plan, log)

    def with_those_that_fit(cluster: Cluster) -> QuantizeReport:
        budgets = start.take_up(plan, settings, source.network, cluster)
        # The job is now known to start, and only now does it touch what an earlier run left.
        ours = journal.on(cluster)
        final, job = ours.begin(begun.job, plan, settings)
        if text is None:
            ours.record("text", windows.entry(corpus))
        log.start(settings, final.forecast, cluster)

        final, parts, scores, blocks = _quantize_parts(
            source.on(cluster), corpus, final, ours, *budgets, cluster, log
        )
        # The streams and tables are gone by now, before shards fill memory.
        made = QuantizeReport.of(settings, final, corpus, scores, blocks)
        made = cluster.lead(
            lambda: publish(ours, parts, source, final, corpus, made, job, settings)
        )
        log.end(made, cluster)
        return made

    return everyone.within(plan.sharing.ranks, with_those_that_fit)


def _quantize_parts(
    source: TracedModel,
    corpus: Corpus,
    plan: Plan,
    journal: Journal,
    for_streams: Budget,
    for_caches: Budget,
    cluster: Cluster,
    report: Listener,
) -> tuple[Plan, list[str], quality.Quality, list[BlockDone]]:
    """Returns the final plan, the journal's entries that hold the model, and how good that is."""
    network = source.network
    original = Stream.begin(network, source.read(None), corpus.windows, cluster, for_streams)
    journal.check_source("embeddings", [original.outer])

    # Survey: where errors matter, and so which precision a size target gives each layer.
    chosen, surveyed = journal.resume("plan") if plan.target else None, None
    if (plan.target and not chosen) or survey.lacks_grams(journal, plan, network):
        surveyed = survey.survey(source, original, plan, journal, cluster, report)
    if plan.target:
        chosen = chosen or journal.record("plan", survey.allocate(surveyed, plan, network, cluster))
        plan = plan.with_choices(chosen.facts, report)

    # Embeddings. A tied table is also the head, and so needs the source's last hidden states.
    if (tables := journal.resume("embeddings")) is None:
        at_head = surveyed.at_head if surveyed else None
        if at_head is None and plan.calibrated_head(network) == "table":
            at_head = survey.run_to_head(source, original, plan, report)
        tables = embeddings.quantize(original, at_head, plan, cluster, report)
        tables = journal.record("embeddings", tables)
        del at_head
    quantized = original.with_outer(tables.arrays)
    del surveyed

    # Blocks. Both streams pass each in turn, also those that the journal already has.
    anatomist = Anatomist(network, original.outer, corpus.windows[0], plan.recipe, cluster)
    blocks: list[BlockDone] = []
    if plan.sharing.blocks_at_once > 1:
        original, quantized, blocks = blocks_at_once.quantize(
            source, original, quantized, anatomist, plan, journal, for_caches, cluster, report
        )
    for index in range(len(blocks), network.depth):
        report(Progress("Blocks", index, network.depth))
        wanted = targets.run_source(source, original, anatomist, plan.recipe, for_caches)
        journal.check_source(f"block-{index}", wanted.block.stored())
        original, cached = wanted.after, None
        if entry := journal.resume(f"block-{index}"):
            del wanted
            report(Replayed(index))
        else:
            part, grams = plan.of(index, network), survey.grams_of(index, journal, plan)
            result = block.calibrate(wanted, quantized, grams, part, cluster, report)
            del wanted, grams  # tuning needs their memory
            result = tuning.tune(result, part, cluster, report)
            entry = journal.record(f"block-{index}", ours := result.entry(part))
            cached = result.cached if entry is ours else None  # else rank 0's differed, and holds
            del result, ours
            report(BlockDone(index, **entry.facts))
        blocks.append(BlockDone(index, **entry.facts))
        with timing.timed("advancing"):
            quantized = quantized.advanced(network.load(entry.arrays), cached)
    report(Progress("Blocks", network.depth, network.depth))
    experts.report_coverage(blocks, report)

    # An untied head, and the score on held-out windows.
    if (outer := journal.resume("head")) is None:
        outer = journal.record("head", head.quantize(original, quantized, plan, cluster, report))
    quantized = quantized.with_outer(outer.arrays)
    parts = [*(f"block-{index}" for index in range(network.depth)), "head"]
    with timing.timed("head"):
        scores = quality.measure(original, quantized, corpus.windows, plan.held_out, cluster)
    del quantized, tables

    if plan.recipe.distill_steps:
        parts, scores = distill.distill(
            journal, parts, original, outer.arrays, corpus.windows, scores, plan, cluster, report
        )
    return plan, parts, scores, blocks
