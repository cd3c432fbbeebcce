"""A quantization job, top to bottom. Every rank runs it; `cluster.lead` marks rank 0's own work.

Each step that does maths on the model is a file in `stages/`, and is imported here by its name.
A finished step is in the journal, so resuming is an `if` around it. The steps are in `_begin`,
`_block` and `_end`, and ranks share them `_by_windows` or `_by_blocks`.
"""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from distq.backend import device, kernels
from distq.cluster import Cluster
from distq.evaluate import quality
from distq.evaluate.report import VerifyReport
from distq.evaluate.review import Reviewer
from distq.events import BlockDone, Listener, Progress, Replayed
from distq.plan import planning
from distq.plan.forecast import Forecast
from distq.plan.planning import Plan
from distq.run import fingerprint, start, timing, windows
from distq.run.handover import Deputy, Errands, Mail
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
    distill,
    embeddings,
    experts,
    head,
    scouting,
    survey,
    targets,
    tuning,
)
from distq.tracing.anatomy import Anatomist
from distq.tracing.model import TracedModel
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream

# The final plan, the journal's entries that hold the model, how good that is, and its blocks.
Outcome = tuple[Plan, list[str], quality.Quality, list[BlockDone]]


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
    source = TracedModel(begun.folder, settings.trust_remote_code, everyone, settings.spill_folder)
    journal = Journal(workspace, begun.root, begun.folder.adapter is None, everyone, log)
    earlier = None if settings.restart else journal.begun()
    plan = planning.make_plan(settings, source, everyone, log, earlier)
    plan.forecast.require_disk_space()

    timing.take()
    text = None if settings.restart else journal.resume("text")
    corpus = windows.recalled(text) if text else windows.draw(settings, source, everyone, log)
    plan = planning.fitted(plan, settings, source, corpus.windows, earlier, everyone, log)
    windows.announce(corpus, plan, log)

    def with_those_that_work(cluster: Cluster) -> QuantizeReport:
        budgets = start.take_up(plan, settings, source.network, cluster)
        # The job is now known to start, and only now does it touch what an earlier run left.
        ours = journal.on(cluster)
        final, job = ours.begin(begun.job, plan, settings.restart)
        if text is None:
            ours.record("text", windows.entry(corpus))
        log.start(settings, final.forecast, cluster)

        way = _by_blocks if final.sharing.layout.by_blocks else _by_windows
        outcome = way(source.on(cluster), corpus.windows, final, ours, *budgets, cluster, log)

        # The streams and tables are gone by now, before shards fill memory.
        def published() -> QuantizeReport:
            assert outcome is not None
            final, parts, scores, blocks = outcome
            made = QuantizeReport.of(settings, final, corpus, scores, blocks)
            return publish(ours, parts, source, final, corpus, made, job, settings)

        made = cluster.lead(published)
        log.end(made, cluster)
        return made

    return everyone.within(plan.sharing.layout.ranks, with_those_that_work)


def _by_windows(
    source: TracedModel,
    windows: np.ndarray,
    plan: Plan,
    journal: Journal,
    for_streams: Budget,
    for_caches: Budget,
    cluster: Cluster,
    report: Listener,
) -> Outcome | None:
    """One rank, or all on one block after another, each with its share of the windows."""
    plan, original, quantized = _begin(source, windows, plan, journal, for_streams, cluster, report)
    anatomist = Anatomist(source.network, original.outer, windows[0], plan.recipe, cluster)
    every, chains = range(source.network.depth), journal.branches(plan.sharing.layout.cuts)
    chain, blocks, held_out = chains[0], [], None
    for index in every:
        report(Progress("Blocks", index, len(every)))
        if index in plan.sharing.layout.cuts:  # the job began by blocks, on more ranks
            chain, held_out = chains[index], held_out or quantized.only(plan.held_out)
            quantized = original.with_outer(quantized.outer)
        original, quantized, done = _block(
            source, every, original, quantized, anatomist, plan, chain, for_caches, cluster, report
        )
        blocks.append(done)
    report(Progress("Blocks", len(blocks), len(blocks)))
    experts.report_coverage(blocks, report)
    journal.merge(chains.values())

    parts, scores = _end(original, quantized, held_out, windows, plan, journal, cluster, report)
    del quantized, held_out
    if plan.recipe.distill_steps:
        parts, scores = distill.distill(
            journal, parts, original, windows, scores, plan, cluster, report
        )
    return plan, parts, scores, blocks


def _by_blocks(
    source: TracedModel,
    windows: np.ndarray,
    plan: Plan,
    journal: Journal,
    for_streams: Budget,
    for_caches: Budget,
    cluster: Cluster,
    report: Listener,
) -> Outcome | None:
    """Each rank takes a run of blocks through every stage. Only rank 0 has the outcome."""
    layout, network, alone = plan.sharing.layout, source.network, Cluster()
    mail, run = Mail.open(cluster, for_streams), layout.runs(network.depth).get(cluster.rank)
    scouts = cluster if layout.scouts > 1 else alone
    if cluster.rank < layout.scouts:
        reading, journal = source.on(scouts), journal.on(scouts)
        plan, original, quantized = _begin(
            reading, windows, plan, journal, for_streams, scouts, report
        )
        anatomist = Anatomist(network, original.outer, windows[0], plan.recipe, scouts)
        errands = Errands(journal.on(alone), quantized, windows, plan, mail, cluster, report)
        original = scouting.scout(
            reading, original, anatomist, errands, plan, journal, scouts, report
        )
    source = source.on(alone)

    if cluster.rank and run:
        source.supply.expect(run.start)
        deputy = Deputy(mail, cluster.rank, report)
        own_plan, theirs, ours, probing = deputy.briefed(network, windows)
        for index in run:
            report(Progress("Its blocks", index - run.start, len(run)))
            theirs, ours, _ = _block(
                source, run, theirs, ours, probing, own_plan, deputy, for_caches, alone, deputy
            )
        deputy.finish(ours)
        del theirs, ours

    outcome = None
    if cluster.rank == 0 and run:
        anatomist, chain = anatomist.on(alone), errands.chains[run.start]
        quantized = original.with_outer(quantized.outer)
        for _ in run:
            errands.take_in()
            original, quantized, done = _block(
                source, run, original, quantized, anatomist, plan, chain, for_caches, alone, report
            )
            errands.blocks[done.index] = done
        blocks, held_out = errands.finish()
        experts.report_coverage(blocks, report)
        journal = journal.on(alone)
        journal.merge(errands.chains.values())
        outcome = (
            plan,
            *_end(original, quantized, held_out, windows, plan, journal, alone, report),
            blocks,
        )
        del quantized, held_out

    if plan.recipe.distill_steps and cluster.rank < layout.scouts:
        _, parts, scores, blocks = scouts.lead(lambda: cast(Outcome, outcome))
        teacher, journal = replace(original, index=network.depth), journal.on(scouts)
        parts, scores = distill.distill(
            journal, parts, teacher, windows, scores, plan, scouts, report
        )
        outcome = plan, parts, scores, blocks
    return outcome


def _begin(
    source: TracedModel,
    windows: np.ndarray,
    plan: Plan,
    journal: Journal,
    for_streams: Budget,
    cluster: Cluster,
    report: Listener,
) -> tuple[Plan, Stream, Stream]:
    """All before the blocks. Returns the final plan, the source's stream and the quantized one."""
    network = source.network
    original = plan.stream(network, source.read(None), windows, cluster, for_streams)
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
    return plan, original, original.with_outer(tables.arrays)


def _block(
    source: TracedModel,
    run: range,
    original: Stream,
    quantized: Stream,
    anatomist: Anatomist,
    plan: Plan,
    journal: Journal | Deputy,
    for_caches: Budget,
    cluster: Cluster,
    report: Listener,
) -> tuple[Stream, Stream, BlockDone]:
    """Both streams pass the next block of a run, also one that the journal already has."""
    index, network = original.index, source.network
    with timing.timed("reading"):
        stored = source.read_block(index, original.budget, index + 1 if index + 1 in run else -1)
        journal.check_source(f"block-{index}", stored.stored())
    wanted = targets.run_source(stored, original, anatomist, plan.recipe, for_caches)
    original, cached = wanted.after, None
    del stored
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
    with timing.timed("advancing"):
        quantized = quantized.advanced(network.load(entry.arrays), cached)
    return original, quantized, BlockDone(index, **entry.facts)


def _end(
    original: Stream,
    quantized: Stream,
    held_out: Stream | None,
    windows: np.ndarray,
    plan: Plan,
    journal: Journal,
    cluster: Cluster,
    report: Listener,
) -> tuple[list[str], quality.Quality]:
    """An untied head, and the score. Returns the journal's entries that hold the model, and that.

    held_out: where the first run left them, if the quantized stream began again after it.
    """
    if (outer := journal.resume("head")) is None:
        outer = journal.record("head", head.quantize(original, quantized, plan, cluster, report))
    network, scored = original.network, held_out or quantized
    parts = [*(f"block-{index}" for index in range(network.depth)), "head"]
    with timing.timed("head"):
        for name in parts[scored.index : -1]:
            scored = scored.advanced(network.load(journal.load(name).arrays))
        scored = scored.with_outer(outer.arrays)
        return parts, quality.measure(original, scored, windows, plan.held_out, cluster)
