"""Plan a job from the model's config and the machines, and refuse one that cannot fit."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from distq.backend import device
from distq.calibration.corpus import window_length
from distq.checkpoint import places, swift
from distq.cluster import Cluster
from distq.events import Info, Listener, Notice, amount
from distq.methods.affine import layer_bytes
from distq.methods.weights import Weights
from distq.plan import forecast, machines, refusal, sharing
from distq.plan.forecast import Forecast
from distq.plan.machines import Machine, Volume
from distq.plan.precisions import Precisions, choose_precisions
from distq.plan.sharing import Begun, Sharing
from distq.plan.work import Work, describe
from distq.settings import Precision, QuantizeSettings, Recipe
from distq.settings.quantize import LENGTH_WITH_TESSERAQ
from distq.sources.folder import ModelFolder, hub_cache
from distq.tracing import window
from distq.tracing.model import TracedModel
from distq.tracing.network import Network, Part
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream
from distq.tracing.window import Peaks


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """train, held_out: window numbers. batch: the windows of a gradient step."""

    recipe: Recipe
    train: range
    held_out: range
    batch: int
    seed: int


@dataclass(frozen=True, kw_only=True)
class PartPlan(Schedule):
    """What is to become of one part. layers: by path, those to quantize.

    precise: parameters that stay in float32. experts_*: how many are handled at a time.
    """

    layers: dict[str, Precision]
    shapes: dict[str, tuple[int, ...]]
    dtype: mx.Dtype
    precise: frozenset[str]
    experts_measured: int
    experts_tuned: int

    def split_precise(self, weights: Weights) -> tuple[Weights, Weights]:
        """The weights that take the checkpoint's dtype, and those that stay as they are."""
        precise = {name: weights[name] for name in weights if name in self.precise}
        return {name: w for name, w in weights.items() if name not in precise}, precise


@dataclass(frozen=True, kw_only=True)
class Plan(Schedule):
    """target: the most bytes to store, if the user set that."""

    precisions: Precisions
    target: int | None
    work: Work
    machines: list[Machine]
    sharing: Sharing
    forecast: Forecast

    def of(self, part: Part, network: Network) -> PartPlan:
        layers = self.precisions.layers.items()
        return PartPlan(
            **{name: getattr(self, name) for name in Schedule.__annotations__},
            layers={path: p for path, p in layers if network.layers[path].part == part},
            shapes=network.shapes,
            dtype=device.dtype_named(self.precisions.dtype),
            precise=self.precisions.precise,
            experts_measured=self.sharing.experts_measured,
            experts_tuned=self.sharing.experts_tuned,
        )

    def stream(
        self,
        network: Network,
        outer: Weights,
        windows: np.ndarray,
        cluster: Cluster,
        budget: Budget,
    ) -> Stream:
        together = self.work.together
        return Stream.begin(network, outer, windows, cluster, budget, together, self.held_out)

    def calibrated_head(self, network: Network) -> str | None:
        """The kind of layer that the head is, if it gets statistics."""
        wanted = self.recipe.needs_statistics and self.precisions.calibrates_head(network)
        return network.layers[str(self.precisions.head)].kind if wanted else None

    def with_choices(self, chosen: dict[str, list[int]], report: Listener) -> "Plan":
        """chosen: by path, the bits and group size that the size target gave."""
        layers = self.precisions.layers | {path: Precision(*p) for path, p in chosen.items()}
        counts = sorted(Counter(precision.bits for precision in layers.values()).items())
        report(Info("Layers: " + ", ".join(f"{n} at {b} bits" for b, n in counts) + "."))
        return replace(self, precisions=replace(self.precisions, layers=layers, choices={}))


def make_plan(
    settings: QuantizeSettings,
    source: TracedModel,
    cluster: Cluster,
    report: Listener,
    begun: Begun | None = None,
) -> Plan:
    """From the config alone."""
    folder, network = source.folder, source.network
    settings = swift.with_defaults(settings, folder)
    target = settings.target_bytes(network.weight_count)
    precisions = choose_precisions(network, settings, folder)
    precisions = _with_carried(precisions, source, target, cluster)
    measured = machines.measure(settings, cluster, source.supply.is_local)
    plan = _laid_out(settings, source, precisions, measured, None, begun, cluster)
    _announce(settings, source, plan, cluster.size, report)
    return plan


def fitted(
    plan: Plan,
    settings: QuantizeSettings,
    source: TracedModel,
    windows: np.ndarray,
    begun: Begun | None,
    cluster: Cluster,
    report: Listener,
) -> Plan:
    """Revise the plan by the windows drawn, by what one really takes, and by the weights."""
    gradients, length = plan.work.takes_gradients, windows.shape[1]
    mx.clear_cache()
    residents = zip(plan.machines, cluster.all_gather(device.resident_bytes()), strict=True)
    peaks = cluster.lead(lambda: window.measure(source.network, length, gradients))
    now = [replace(machine, resident=resident) for machine, resident in residents]
    _laid_out(settings, source, plan.precisions, now, peaks, begun, cluster)  # may refuse

    source_dtype = source.fetch()
    _report_new_remarks(source.folder, report)
    precisions = replace(plan.precisions, dtype=settings.dtype or source_dtype)
    precisions = _with_carried(precisions, source, plan.target, cluster)
    copies = zip(now, cluster.all_gather(source.supply.is_local), strict=True)
    now = [replace(machine, has_source=has_source) for machine, has_source in copies]
    new = _laid_out(settings, source, precisions, now, peaks, begun, cluster)
    if len({(one.sharing.layout, one.sharing.distilling) for one in (plan, new)}) > 1:
        report(Info("With the weights at hand and a window's memory measured, the plan changes:"))
        for event in forecast.in_words(new.forecast, new.sharing, new.work):
            report(event)
    return replace(new, held_out=range(len(plan.train), len(windows)))


def _laid_out(
    settings: QuantizeSettings,
    source: TracedModel,
    precisions: Precisions,
    measured: list[Machine],
    peaks: Peaks | None,
    begun: Begun | None,
    cluster: Cluster,
) -> Plan:
    folder, network, recipe = source.folder, source.network, settings.recipe
    target = settings.target_bytes(network.weight_count)
    guess, float_bytes = (
        precisions.guessed(target, network),
        layer_bytes(1, None, folder.declared_dtype),
    )

    def work_of(settings: QuantizeSettings) -> Work:
        length = window_length(folder, settings.sequence_length, settings.default_sequence_length)
        return describe(network, guess, settings, length, float_bytes)

    work = replace(work_of(settings), window=peaks)
    cluster.lead(lambda: refusal.require_room(work, measured[0], settings, work_of))
    shared = cluster.lead(lambda: sharing.choose(work, measured, settings, begun))
    written = cluster.lead(lambda: _written(settings, folder, work))
    return Plan(
        recipe=recipe if shared.distilling else replace(recipe, distill_steps=0),
        train=range(work.train),
        held_out=range(work.train, work.windows),
        batch=settings.batch_size,
        seed=settings.seed,
        precisions=precisions,
        target=target,
        work=work,
        machines=measured,
        sharing=shared,
        forecast=forecast.forecast(work, shared, measured, guess.layers, written),
    )


def _with_carried(
    precisions: Precisions, source: TracedModel, target: int | None, cluster: Cluster
) -> Precisions:
    """Count what is carried over, as far as that is known, and check the size target."""
    files = source.files
    carried, twice = cluster.lead(
        lambda: (files.carried_bytes(precisions.dtype), frozenset(files.copies.values()))
    )
    precisions = replace(precisions, carried_bytes=carried, twice=twice)
    if target is not None:
        precisions.check_reaches(target, source.network)
    return precisions


def _report_new_remarks(folder: ModelFolder, report: Listener) -> None:
    while folder.remarks:
        report(Notice(folder.remarks.pop(0)))


def _written(
    settings: QuantizeSettings, folder: ModelFolder, work: Work
) -> list[tuple[Volume, int]]:
    output = Path(settings.mlx_path).expanduser().resolve()
    done = sum(file.stat().st_size for file in places.work_folder(output).rglob("*.safetensors"))
    return [
        (Volume.of(places.work_folder(output)), forecast.journal_bytes(work) - done),
        (Volume.of(hub_cache()), folder.bytes_to_download()),
    ]


def _announce(
    settings: QuantizeSettings,
    source: TracedModel,
    plan: Plan,
    ranks: int,
    report: Listener,
) -> None:
    network, length = source.network, plan.work.length
    width = "mixed precision" if plan.precisions.choices else f"{settings.bits} bits"
    report(
        Info(
            f"Quantizing {settings.model} ({network.depth} blocks) to {width} "
            f"with preset {settings.preset} on {ranks} rank{'s' * (ranks > 1)}."
        )
    )
    if settings.sequence_length is None:
        why = f"the default without TesseraQ, which takes {LENGTH_WITH_TESSERAQ}"
        if length < settings.default_sequence_length:
            why = "the model's whole context"
        elif plan.recipe.tesseraq_steps:
            why = "the default with TesseraQ"
        report(Info(f"Windows: {length} tokens, {why}. --sequence-length sets another length."))
    for event in forecast.in_words(plan.forecast, plan.sharing, plan.work):
        report(event)
    if (asked := device.memory_per_rank()) > (free := device.free_per_rank()) * 1.1:
        report(Notice(f"Rank 0 may use {amount(asked)}, but only {amount(free)} is free for it."))
    _report_new_remarks(source.folder, report)
    if raised := plan.precisions.raised:
        added = sum(raised.values())
        report(
            Notice(
                f"mlx-lm's model asks for more bits in some layers, which adds {amount(added)}, or "
                f"{8 * added / network.weight_count:.2f} bits a weight. To lift that, pass "
                f"{' '.join(raised)}, or let --target-bits choose."
            )
        )
    if obstacle := swift.obstacle(source.folder, plan.forecast.layers):
        report(Notice(obstacle))
    alike: dict[tuple[str, str], list[str]] = {}
    for path, note in plan.precisions.notes.items():
        alike.setdefault((network.local_name(path), note), []).append(path)
    for (name, note), paths in alike.items():
        which = paths[0] if len(paths) == 1 else f"{name} in {len(paths)} blocks"
        report(Notice(f"{which}: {note}."))
