"""Plan a job from the model's config and the machines, and refuse one that cannot fit."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from distq.backend import compute, device
from distq.calibration.corpus import Corpus, window_length
from distq.checkpoint import places, swift
from distq.cluster import Cluster
from distq.events import Info, Listener
from distq.methods.affine import layer_bytes
from distq.methods.weights import Weights
from distq.plan import forecast, machines, refusal, sharing, training
from distq.plan.announcement import announce, in_words, report_new_remarks
from distq.plan.disks import Use, in_journal, to_download
from distq.plan.forecast import Forecast
from distq.plan.machines import Machine
from distq.plan.macs import CacheSize
from distq.plan.precisions import Precisions, choose_precisions
from distq.plan.sharing import Begun, Sharing
from distq.plan.work import Work, describe
from distq.settings import BITS, Precision, QuantizeSettings, Recipe
from distq.settings.quantize import DEFAULT_LENGTH
from distq.sources.folder import ModelFolder
from distq.tracing import window
from distq.tracing.model import TracedModel
from distq.tracing.network import Network
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream
from distq.tracing.window import Peaks


@dataclass(frozen=True, kw_only=True)
class Plan:
    """train, held_out: window numbers. batch_size: the windows of a gradient step.

    target: the most bytes to store, if the user set that. baseline_bits: see `evaluate.baseline`.
    """

    recipe: Recipe
    train: range
    held_out: range
    batch_size: int
    seed: int
    precisions: Precisions
    target: int | None
    work: Work
    machines: list[Machine]
    sharing: Sharing
    forecast: Forecast
    baseline_bits: int | None

    def stream(
        self,
        network: Network,
        outer: Weights,
        windows: np.ndarray,
        cluster: Cluster,
        budget: Budget,
    ) -> Stream:
        dtypes = replace(self.precisions.dtypes, main=self.work.compute_dtype)
        batches = self.work.together, self.held_out
        return Stream.begin(network, outer, windows, cluster, budget, *batches, dtypes)

    def calibrated_head(self, network: Network) -> str | None:
        """The kind of layer that the head is, if it gets statistics."""
        wanted = self.precisions.calibrates_head(network, self.recipe)
        return network.layers[str(self.precisions.head)].kind if wanted else None

    def with_choices(self, chosen: dict[str, list[int]], report: Listener) -> "Plan":
        """chosen: by path, the bits and group size that the size target gave."""
        layers = self.precisions.layers | {path: Precision(b, g) for path, (b, g) in chosen.items()}
        counts = sorted(Counter(precision.bits for precision in layers.values()).items())
        report(Info("Layers: " + ", ".join(f"{n} at {b} bits" for b, n in counts) + "."))
        return replace(self, precisions=replace(self.precisions, layers=layers, choices={}))


def make_plan(
    settings: QuantizeSettings,
    source: TracedModel,
    report: Listener,
    begun: Begun | None,
    outputs: int,
) -> Plan:
    """From the config alone. outputs: how many the job makes."""
    settings = swift.with_defaults(settings, source.folder)
    precisions = precisions_of(settings, source)
    measured = machines.measure(settings, source.cluster, source.is_local)
    plan = _laid_out(settings, source, precisions, measured, None, begun, outputs)
    announce(settings, source, plan.precisions, plan.work, plan.sharing, plan.forecast, report)
    return plan


def precisions_of(settings: QuantizeSettings, source: TracedModel) -> Precisions:
    target = settings.target_bytes(source.network.weight_count)
    exact = source.cluster.lead(source.files.exact)
    precisions = choose_precisions(source.network, settings, source.folder, exact)
    return _with_carried(precisions, source, target)


def work_of(
    settings: QuantizeSettings, source: TracedModel, guess: Precisions, outputs: int
) -> Work:
    folder = source.folder
    length = window_length(folder, settings.sequence_length, DEFAULT_LENGTH)
    float_bytes = layer_bytes(1, None, folder.declared_dtype)
    return replace(describe(source.network, guess, settings, length, float_bytes), outputs=outputs)


def fitted(
    plan: Plan,
    settings: QuantizeSettings,
    source: TracedModel,
    corpus: Corpus,
    begun: Begun | None,
    others: list[Work],
    report: Listener,
) -> Plan:
    """Revise the plan by the windows drawn, by what one really takes, and by the weights.

    others: the work of other outputs, whose window need not be measured again.
    """
    cluster, (count, length) = source.cluster, corpus.windows.shape
    gradients = plan.work.takes_gradients or settings.trains
    mx.clear_cache()
    residents = zip(plan.machines, cluster.all_gather(device.resident_bytes()), strict=True)
    known = (w.window for w in others if (w.takes_gradients, w.length) == (gradients, length))
    peaks = next(known, None) or cluster.lead(
        lambda: window.measure(source.network, length, gradients)
    )
    now = [replace(machine, resident=resident) for machine, resident in residents]
    outputs = plan.work.outputs
    _laid_out(settings, source, plan.precisions, now, peaks, begun, outputs)  # may refuse

    dtypes = source.fetch()
    report_new_remarks(source.folder, report)
    settings = swift.with_defaults(settings, source.folder)
    precisions = replace(precisions_of(settings, source), dtype=settings.dtype or dtypes.main)
    precisions = precisions.keeping_wide(dtypes.wide, source.network, settings)
    if wide := sorted(precisions.precise - plan.precisions.precise):
        more = f" and {len(wide) - 1} more" * (len(wide) > 1)
        report(Info(f"Kept in float32, as in the source: {wide[0]}{more}."))
    precisions = _with_carried(precisions, source, plan.target)
    if begun and begun.layers and begun.dtype:  # whatever this release would choose
        precise = precisions.precise - {f"{path}.weight" for path in begun.layers}
        kept = frozenset(p for p in precisions.kept if begun.layers.get(p) == precisions.layers[p])
        precisions = replace(
            precisions, layers=begun.layers, dtype=begun.dtype, precise=precise, kept=kept
        )
    copies = zip(now, cluster.all_gather(source.is_local), strict=True)
    now = [replace(machine, has_source=has_source) for machine, has_source in copies]
    new = _laid_out(settings, source, precisions, now, peaks, begun, outputs)
    if plan.sharing.layout != new.sharing.layout:
        report(Info("With the weights at hand and a window's memory measured, the plan changes:"))
        for event in in_words(new.forecast, new.sharing, new.work):
            report(event)
    return replace(new, held_out=range(len(plan.train), count))


def require_disk_space(plans: list[Forecast]) -> None:
    """For all outputs together. They share the download and what is spilled."""
    first, *others = plans
    more = 2 * sum(other.size_bytes for other in others)
    disks = [
        replace(d, needed_bytes=d.needed_bytes + more * (i == 0)) for i, d in enumerate(first.disks)
    ]
    replace(first, disks=disks).require_disk_space()


def _laid_out(
    settings: QuantizeSettings,
    source: TracedModel,
    precisions: Precisions,
    measured: list[Machine],
    peaks: Peaks | None,
    begun: Begun | None,
    outputs: int,
) -> Plan:
    folder = source.folder
    network = source.network
    cluster = source.cluster
    recipe = settings.recipe
    target = settings.target_bytes(network.weight_count)
    guess = precisions.guessed(target, network)
    on_cpu = measured[0].speed.on_cpu
    dtype = cluster.lead(lambda: compute.dtype_for(precisions.dtype, on_cpu))

    def describing(settings: QuantizeSettings) -> Work:
        return replace(work_of(settings, source, guess, outputs), compute_dtype=dtype)

    work = replace(describing(settings), window=peaks)
    cluster.lead(lambda: refusal.require_room(work, measured[0], settings, describing))
    shared = cluster.lead(lambda: sharing.choose(work, measured, settings, begun))
    cache, trained, journal = CacheSize.of(source, precisions), None, forecast.journal_bytes(work)
    if settings.trains:
        stored = work.language_bytes, work.group_size, precisions.dtype
        made = training.Checkpoint(network, *stored, peaks)
        given = made, source, measured, settings.batch_size, work.length
        trained = cluster.lead(lambda: training.plan(*given))
        journal = max(journal, work.stored_bytes + made.journal_bytes(settings.time is None))
    written = cluster.lead(lambda: _written(settings, folder, work, journal, measured[0]))
    return Plan(
        recipe=recipe,
        train=range(work.train),
        held_out=range(work.train, work.windows),
        batch_size=settings.batch_size,
        seed=settings.seed,
        precisions=precisions,
        target=target,
        work=work,
        machines=measured,
        baseline_bits=settings.block_precision.bits
        if target is None
        else min(BITS, key=lambda bits: abs(bits + 0.5 - 8 * work.language_bytes / work.weights)),
        sharing=shared,
        forecast=forecast.forecast(
            work, shared, measured, guess.layers, written, cache, settings, trained
        ),
    )


def _with_carried(precisions: Precisions, source: TracedModel, target: int | None) -> Precisions:
    """Count what is carried over, as far as that is known, and check the size target."""
    files = source.files
    carried, twice = source.cluster.lead(
        lambda: (files.carried_bytes(precisions.dtype), frozenset(files.copies.values()))
    )
    precisions = replace(precisions, carried_bytes=carried, twice=twice)
    if target is not None:
        precisions.check_reaches(target, source.network)
    return precisions


def _written(
    settings: QuantizeSettings, folder: ModelFolder, work: Work, journal: int, lead: Machine
) -> list[Use]:
    if settings.plan_for:
        return [(lead.spills_to, journal + work.float_bytes * work.weights)]
    output = Path(settings.mlx_path).expanduser().resolve()
    return [in_journal(places.work_folder(output), journal), to_download(folder)]
