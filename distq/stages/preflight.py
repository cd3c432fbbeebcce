"""Check a job's inputs, cheapest first, and gather what its stages need."""

import dataclasses
import functools

import mlx.core as mx
import numpy as np

from distq.backend import device
from distq.calibration.corpus import Corpus
from distq.checkpoint.fingerprint import digest
from distq.checkpoint.journal import Entry, Journal
from distq.checkpoint.workspace import Workspace
from distq.cluster import Cluster
from distq.events import Info, Listener, Notice
from distq.models.shared import SharedModel
from distq.plan import Plan, make_plan
from distq.settings import QuantizeSettings, Recipe
from distq.stages.claim import Claim
from distq.stages.context import Context
from distq.stages.ledger import Ledger
from distq.stages.text import read_corpus, samples_the_model

# Float32 for itself, its best value, its gradient twice, and Adam's two sums.
_BYTES_PER_VARIABLE = 24


def prepare(
    settings: QuantizeSettings,
    claim: Claim,
    workspace: Workspace,
    cluster: Cluster,
    report: Listener,
) -> Context:
    ledger = Ledger(Journal(workspace), digest(claim.job), cluster, report)
    source = SharedModel(claim.folder, settings.trust_remote_code, cluster)
    # The dtype is not known before the weights are; 16 bits gives the smallest plan.
    plan = make_plan(source.network, settings, settings.dtype or "float16")
    _check_target(plan, settings, source)

    @functools.cache
    def fetched_plan() -> Plan:
        source_dtype = source.fetch()
        final = dataclasses.replace(plan, dtype=settings.dtype or source_dtype)
        _check_target(final, settings, source)
        return final

    def read_text() -> Entry:
        if samples_the_model(settings):
            fetched_plan()  # its messages about damaged weights are clearer than the sampler's
        corpus = cluster.lead(lambda: read_corpus(settings, claim.folder, report))
        fetched_plan()  # nothing is journaled for a job that is refused
        return Entry({"windows": mx.array(corpus.windows)}, {"name": corpus.name})

    text, _ = ledger.step("text", read_text)
    corpus = Corpus(text.facts["name"], np.array(text.arrays["windows"]))
    train = range(settings.num_samples if settings.needs_calibration else 0)
    size = fetched_plan().stored_bytes(source.network)
    return Context(
        settings=settings,
        source=source,
        plan=fetched_plan(),
        recipe=_affordable(settings, size, source, cluster, report),
        corpus=corpus,
        job=claim.job,
        workspace=workspace,
        ledger=ledger,
        train=train,
        held_out=range(len(train), len(corpus.windows)),
        cluster=cluster,
        report=report,
    )


def _check_target(plan: Plan, settings: QuantizeSettings, source: SharedModel) -> None:
    if (target := settings.target_bytes(source.network.weight_count)) is not None:
        plan.check_reaches(target, source.network)


def _affordable(
    settings: QuantizeSettings, size: int, source: SharedModel, cluster: Cluster, report: Listener
) -> Recipe:
    """The recipe, less distillation if the quantized model does not fit every rank."""
    weights = source.network.weight_count
    variables = 2 * weights // settings.group_size
    needed = (settings.target_bytes(weights) or size) + variables * _BYTES_PER_VARIABLE
    room = min(cluster.all_gather(device.memory_per_rank()))
    if not settings.recipe.distill_steps or needed <= room:
        return settings.recipe
    report(
        Notice(
            f"Distillation is left out: it needs {needed / 1e9:.1f} GB on every rank, and the "
            f"smallest has {room / 1e9:.1f} GB. The other stages run as usual."
        )
    )
    return dataclasses.replace(settings.recipe, distill_steps=0)


def announce(context: Context) -> None:
    corpus, plan = context.corpus, context.plan
    settings, network, ranks = context.settings, context.network, context.cluster.size
    width = "mixed precision" if plan.choices else f"{settings.bits} bits"
    context.report(
        Info(
            f"Quantizing {settings.model} ({network.depth} blocks) to {width} "
            f"with preset {settings.preset} on {ranks} rank{'s' * (ranks > 1)}."
        )
    )
    context.report(
        Info(
            f"Text: {corpus.name}, {len(context.train)} calibration and {len(context.held_out)} "
            f"held-out windows of {corpus.windows.shape[1]} tokens."
        )
    )
    context.report(Info("If this run stops, the same command carries on where it was."))
    for remark in context.source.folder.remarks:
        context.report(Notice(remark))
    alike: dict[tuple[str, str], list[str]] = {}
    for path, note in plan.notes.items():
        alike.setdefault((network.local_name(path), note), []).append(path)
    for (name, note), paths in alike.items():
        which = paths[0] if len(paths) == 1 else f"{name} in {len(paths)} blocks"
        context.report(Notice(f"{which}: {note}."))
