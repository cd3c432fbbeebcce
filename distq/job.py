"""A quantization job, top to bottom. Every rank runs it; `cluster.lead` marks rank 0's own work.

Each step that does maths on the model is a file in `stages/`, and is imported here by its name.
A finished step is in the journal, so resuming is an `if` around it. The steps are in `_begin`,
`_block` and `_end`, and ranks share them `_by_windows` or `_by_blocks`. A job makes one size or
several, which then share the source's stream.
"""

import functools
from dataclasses import replace

import numpy as np

from distq.cluster import Cluster
from distq.evaluate import quality
from distq.events import BlockDone, Listener, Progress, Replayed
from distq.run import start, timing
from distq.run.handover import Deputy, Errands, Mail
from distq.run.preparation import Prepared
from distq.run.publish import publish
from distq.run.report import QuantizeReport
from distq.run.size import Size
from distq.stages import (
    basis,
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


def make(
    jobs: list[Prepared], source: TracedModel, report: Listener, cluster: Cluster
) -> list[QuantizeReport]:
    """Write the checkpoints of jobs that have their text, their basis and their ranks in common."""
    corpus, tightest = jobs[0].corpus, min(jobs, key=lambda job: min(job.plan.sharing.rooms))
    budgets = start.take_up(tightest.plan, tightest.settings, source.network, cluster)
    # The job is now known to start, and only now does it touch what an earlier run left.
    sizes = [job.begin(cluster) for job in jobs]
    source = basis.chosen(source.on(cluster), corpus.windows, sizes, budgets[0], cluster, report)

    if sizes[0].plan.sharing.layout.by_blocks:
        _by_blocks(source, corpus.windows, sizes[0], *budgets, cluster)
    else:
        _by_windows(source, corpus.windows, sizes, *budgets, cluster, report)

    # The streams and tables are gone by now, before shards fill memory.
    made = []
    for job, size in zip(jobs, sizes, strict=True):
        made.append(cluster.lead(functools.partial(publish, job, size, source)))
        job.log.end(made[-1], cluster)
    return made


def _by_windows(
    source: TracedModel,
    windows: np.ndarray,
    sizes: list[Size],
    for_streams: Budget,
    for_caches: Budget,
    cluster: Cluster,
    report: Listener,
) -> None:
    """One rank, or all on one block after another, each with its share of the windows."""
    original = _begin(source, windows, sizes, for_streams, cluster, report)
    recipe, cuts = sizes[0].plan.recipe, sizes[0].plan.sharing.layout.cuts
    dtypes = sizes[0].plan.precisions.dtypes
    anatomist = Anatomist(source.network, original.outer, windows[0], recipe, cluster, dtypes)
    every, chains = range(source.network.depth), [size.journal.branches(cuts) for size in sizes]
    for index in every:
        report(Progress("Blocks", index, len(every)))
        for size, its in zip(sizes, chains, strict=True):
            if index in cuts:  # the job began by blocks, on more ranks
                size.held_out = size.held_out or size.stream.only(size.plan.held_out)
                size.stream = original.with_outer(size.stream.outer)
            size.chain = its.get(index, size.chain)
        original = _block(source, every, original, sizes, anatomist, for_caches, cluster)
    report(Progress("Blocks", len(every), len(every)))

    for size, its in zip(sizes, chains, strict=True):
        size.journal.merge(its.values())
        _end(original, size, windows, cluster)
    for size in (size for size in sizes if size.plan.recipe.distill_steps):
        distill.distill(size, original, windows, cluster)


def _by_blocks(
    source: TracedModel,
    windows: np.ndarray,
    size: Size,
    for_streams: Budget,
    for_caches: Budget,
    cluster: Cluster,
) -> None:
    """Each rank takes a run of blocks through every stage. Only rank 0's size is finished."""
    layout = size.plan.sharing.layout
    network = source.network
    alone = Cluster()
    report = size.report
    mail, run = Mail.open(cluster, for_streams), layout.runs(network.depth).get(cluster.rank)
    scouts = cluster if layout.scouts > 1 else alone
    if cluster.rank < layout.scouts:
        reading, size.journal = source.on(scouts), size.journal.on(scouts)
        size.chain = size.journal
        original = _begin(reading, windows, [size], for_streams, scouts, report)
        recipe, dtypes = size.plan.recipe, size.plan.precisions.dtypes
        anatomist = Anatomist(network, original.outer, windows[0], recipe, scouts, dtypes)
        errands = Errands(
            size.journal.on(alone), size.stream, windows, size.plan, mail, cluster, report
        )
        original = scouting.scout(reading, original, anatomist, errands, size, scouts)
    source = source.on(alone)

    if cluster.rank and run:
        source.supply.expect(run.start)
        deputy = Deputy(mail, cluster.rank, report)
        own = replace(size, report=deputy, chain=deputy)
        own.plan, theirs, own.stream, probing = deputy.briefed(network, windows)
        for index in run:
            report(Progress("Its blocks", index - run.start, len(run)))
            theirs = _block(source, run, theirs, [own], probing, for_caches, alone)
        deputy.finish(own.stream)
        del theirs, own

    if cluster.rank == 0 and run:
        anatomist, size.chain = anatomist.on(alone), errands.chains[run.start]
        size.stream = original.with_outer(size.stream.outer)
        for index in run:
            errands.take_in()
            original = _block(source, run, original, [size], anatomist, for_caches, alone)
            errands.blocks[index] = size.blocks[-1]
        size.blocks, size.held_out = errands.finish()
        size.journal = size.journal.on(alone)
        size.journal.merge(errands.chains.values())
        _end(original, size, windows, alone)

    if size.plan.recipe.distill_steps and cluster.rank < layout.scouts:
        size.parts, size.scores = scouts.lead(lambda: (size.parts, size.scores))
        size.journal = size.journal.on(scouts)
        distill.distill(size, replace(original, index=network.depth), windows, scouts)


def _begin(
    source: TracedModel,
    windows: np.ndarray,
    sizes: list[Size],
    for_streams: Budget,
    cluster: Cluster,
    report: Listener,
) -> Stream:
    """All before the blocks. Returns the source's stream. A size gets its own, and its plan."""
    network, outer = source.network, source.read(None, Size.checker(sizes, "embeddings"))
    original = sizes[0].plan.stream(network, outer, windows, cluster, for_streams)

    # Survey: where errors matter, and so which precision a size target gives each layer.
    chosen = [size.journal.resume("plan") if size.plan.target else None for size in sizes]
    wanting = [
        size
        for size, known in zip(sizes, chosen, strict=True)
        if (size.plan.target and not known) or survey.lacks_grams(size.journal, size.plan, network)
    ]
    surveyed = survey.survey(source, original, wanting, cluster, report) if wanting else None
    at_head = surveyed.at_head if surveyed else None

    for size, known in zip(sizes, chosen, strict=True):
        if size.plan.target:
            known = known or size.journal.record(
                "plan", survey.allocate(surveyed, size.plan, network, cluster)
            )
            size.plan = size.plan.with_choices(known.facts, size.report)
        # Embeddings. A tied table is also the head, and so needs the source's last hidden states.
        if (tables := size.journal.resume("embeddings")) is None:
            if at_head is None and size.plan.calibrated_head(network) == "table":
                at_head = survey.run_to_head(source, original, size.plan, report)
            tables = embeddings.quantize(original, at_head, size.plan, cluster, size.report)
            tables = size.journal.record("embeddings", tables)
        size.stream = original.with_outer(tables.arrays)
    return original


def _block(
    source: TracedModel,
    run: range,
    original: Stream,
    sizes: list[Size],
    anatomist: Anatomist,
    for_caches: Budget,
    cluster: Cluster,
) -> Stream:
    """All streams pass the next block of a run, also one that a journal already has."""
    index, network, name = original.index, source.network, f"block-{original.index}"
    with timing.timed("reading"):
        then = index + 1 if index + 1 in run else -1
        stored = source.read_block(index, original.budget, then, Size.checker(sizes, name))
    recipes = [size.plan.recipe for size in sizes]
    wanted = [targets.run_source(stored, original, anatomist, recipes, for_caches)] * len(sizes)
    after = wanted[0].after
    del stored
    for size in sizes:
        plan, report, cached = size.plan, size.report, None
        if entry := size.chain.resume(name):
            wanted.pop()
            report(Replayed(index))
        else:
            part, grams = plan.of(index, network), survey.grams_of(index, size.chain, plan)
            entering = original if plan.recipe.follows_source else size.stream
            result = block.calibrate(wanted.pop(), entering, grams, part, cluster, report)
            del grams  # tuning needs the memory, as it does that of the last of `wanted`
            result = tuning.tune(result, part, cluster, report)
            entry = size.chain.record(name, ours := result.entry(part, cluster))
            # Rank 0's entry holds, if this rank's differed.
            cached = result.cached if entry is ours and entering is size.stream else None
            del result, ours, entering
            report(BlockDone(index, **entry.facts))
        with timing.timed("advancing"):
            needed = size.stream.only(plan.held_out) if plan.recipe.follows_source else size.stream
            size.stream = needed.advanced(network.load(entry.arrays), cached)
        size.blocks.append(BlockDone(index, **entry.facts))
        del entry, cached, needed
    return after


def _end(original: Stream, size: Size, windows: np.ndarray, cluster: Cluster) -> None:
    """An untied head, and the score. The size's streams are let go."""
    plan, journal, network = size.plan, size.journal, original.network
    experts.report_coverage(size.blocks, len(plan.train), size.report)
    if (outer := journal.resume("head")) is None:
        entering = (
            original.with_outer(size.stream.outer) if plan.recipe.follows_source else size.stream
        )
        outer = journal.record(
            "head", head.quantize(original, entering, plan, cluster, size.report)
        )
    size.parts = [*(f"block-{index}" for index in range(network.depth)), "head"]
    scored = size.held_out or size.stream
    del size.stream
    if plan.precisions.dtype == "float16":
        start = plan.stream(network, outer.arrays, windows, cluster, scored.budget)
        scored = start.only(plan.held_out).running_in(plan.precisions.dtypes)
    with timing.timed("head"):
        for name in size.parts[scored.index : -1]:
            scored = scored.advanced(network.load(journal.load(name).arrays))
        scored, size.held_out = scored.with_outer(outer.arrays), None
        size.scores = quality.measure(original, scored, windows, plan.held_out, cluster, plan.kinds)
