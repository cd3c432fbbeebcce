"""Check a job's inputs, cheapest first, and gather what its stages need."""

import functools
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from distq.backend import device
from distq.calibration.corpus import Corpus
from distq.checkpoint.fingerprint import digest
from distq.checkpoint.journal import Entry, Journal
from distq.checkpoint.workspace import Workspace
from distq.cluster import Cluster
from distq.events import Info, Listener
from distq.forecast import memory
from distq.forecast.layout import Layout
from distq.models.shelf import Store
from distq.plan import Plan
from distq.settings import QuantizeSettings
from distq.stages.claim import Claim
from distq.stages.context import Context
from distq.stages.ledger import Ledger
from distq.stages.planning import Planned, report_new_remarks, with_all_that_is_stored
from distq.stages.stopwatch import Stopwatch
from distq.stages.text import read_corpus, samples_the_model


def prepare(
    settings: QuantizeSettings,
    claim: Claim,
    planned: Planned,
    workspace: Workspace,
    cluster: Cluster,
    report: Listener,
) -> Context:
    """cluster: the ranks that the layout puts to work."""
    timed, source, recipe = Stopwatch(), planned.source.on(cluster), settings.recipe
    ledger = Ledger(Journal(workspace), digest(claim.job), cluster, report)
    cluster.shares = planned.layout.shares
    device.keep_freed_buffers(settings.memory_bytes)

    @functools.cache
    def fetched_plan() -> Plan:
        source_dtype = source.fetch()
        report_new_remarks(source.folder, report)
        plan = replace(planned.plan, dtype=settings.dtype or source_dtype)
        return with_all_that_is_stored(plan, source, settings, cluster)

    def read_text() -> Entry:
        if samples_the_model(settings):
            fetched_plan()  # its messages about damaged weights are clearer than the sampler's
        corpus = cluster.lead(lambda: read_corpus(settings, claim.folder, report))
        fetched_plan()  # nothing is journaled for a job that is refused
        facts = {"name": corpus.name, "records": list(corpus.record_marks)}
        return Entry({"windows": mx.array(corpus.windows)}, facts)

    with timed("files"):
        text, _ = ledger.step("text", read_text)
    records = tuple(text.facts.get("records", ()))
    corpus = Corpus(text.facts["name"], np.array(text.arrays["windows"]), records)
    train = range(settings.num_samples if settings.needs_calibration else 0)
    held_out = range(len(train), len(corpus.windows))
    report(
        Info(
            f"Text: {corpus.name}, {len(train)} calibration and {len(held_out)} "
            f"held-out windows of {corpus.windows.shape[1]} tokens."
        )
    )
    report(Info("If this run stops, the same command carries on where it was."))
    layout = _as_before(planned.layout, settings, ledger, report)
    room, share = layout.rooms[cluster.rank], layout.shares[cluster.rank] / sum(layout.shares)
    for_streams = min(room, memory.streams(planned.work, share, layout.blocks_at_once) * 3 // 2)
    folder = settings.work_dir and str(Path(settings.work_dir).expanduser())
    return Context(
        settings=settings,
        source=source,
        plan=fetched_plan(),
        recipe=recipe if layout.distilling else replace(recipe, distill_steps=0),
        corpus=corpus,
        job=claim.job,
        workspace=workspace,
        ledger=ledger,
        train=train,
        held_out=held_out,
        cluster=cluster,
        report=report,
        layout=layout,
        store=Store(for_streams, folder),
        memos=Store(room - for_streams),
        timed=timed,
    )


def _as_before(
    layout: Layout, settings: QuantizeSettings, ledger: Ledger, report: Listener
) -> Layout:
    """The choices that shape the result stay as the job's first run measured them."""
    chosen = layout
    if (earlier := ledger.recall("layout", ledger.root)) is not None:
        at_once = earlier.facts["blocks_at_once"]
        if settings.parallel != "auto" and (settings.parallel == "blocks") != (at_once > 1):
            at_once = layout.blocks_at_once
        tuned = min(earlier.facts["experts_tuned"], layout.experts_tuned)  # memory comes first
        chosen = replace(layout, blocks_at_once=at_once, experts_tuned=tuned)
    if chosen.blocks_at_once != layout.blocks_at_once:
        report(Info(f"Blocks are tuned {chosen.blocks_at_once} at a time, as this job began."))
    facts = {"blocks_at_once": chosen.blocks_at_once, "experts_tuned": chosen.experts_tuned}
    ledger.record("layout", Entry(facts=facts), ledger.root)
    return chosen
