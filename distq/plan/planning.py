"""Plan a job from the model's config and the machines, and refuse one that cannot fit."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from distq.backend.device import dtype_named
from distq.calibration.corpus import window_length
from distq.checkpoint import places
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Info, Listener, Notice, amount
from distq.methods.affine import layer_bytes
from distq.methods.weights import Weights
from distq.plan import forecast, machines, sharing
from distq.plan.forecast import Forecast
from distq.plan.machines import Volume
from distq.plan.precisions import Precisions, choose_precisions
from distq.plan.sharing import Sharing
from distq.plan.work import Work, describe
from distq.settings import Precision, QuantizeSettings, Recipe
from distq.settings.quantize import LENGTH_WITH_TESSERAQ
from distq.sources.folder import ModelFolder, hub_cache
from distq.tracing.model import TracedModel
from distq.tracing.network import Network, Part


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
    sharing: Sharing
    forecast: Forecast

    def of(self, part: Part, network: Network) -> PartPlan:
        layers = self.precisions.layers.items()
        return PartPlan(
            **{name: getattr(self, name) for name in Schedule.__annotations__},
            layers={path: p for path, p in layers if network.layers[path].part == part},
            shapes=network.shapes,
            dtype=dtype_named(self.precisions.dtype),
            precise=self.precisions.precise,
            experts_measured=self.sharing.experts_measured,
            experts_tuned=self.sharing.experts_tuned,
        )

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
    settings: QuantizeSettings, source: TracedModel, cluster: Cluster, report: Listener
) -> Plan:
    """Needs no weights."""
    folder, network, recipe = source.folder, source.network, settings.recipe
    target = settings.target_bytes(network.weight_count)
    precisions = choose_precisions(network, settings, settings.dtype or folder.declared_dtype)
    precisions = _with_carried(precisions, source, target, cluster)
    guess = precisions.guessed(target, network)
    length = window_length(folder, settings.sequence_length, settings.default_sequence_length)
    work = describe(network, guess, settings, length, layer_bytes(1, None, folder.declared_dtype))
    measured = machines.measure(settings, cluster)
    if settings.samples_the_model:
        _require_room_to_sample(work, measured[0])
    shared = cluster.lead(lambda: sharing.choose(work, measured, settings))
    written = cluster.lead(lambda: _written(settings, folder, work))
    plan = Plan(
        recipe=recipe if shared.distilling else replace(recipe, distill_steps=0),
        train=range(work.train),
        held_out=range(work.train, work.windows),
        batch=settings.batch_size,
        seed=settings.seed,
        precisions=precisions,
        target=target,
        sharing=shared,
        forecast=forecast.forecast(work, shared, measured, guess.layers, written),
    )
    _announce(settings, source, plan, length, cluster.size, report)
    plan.forecast.require_disk_space()
    return plan


def with_weights(
    plan: Plan,
    settings: QuantizeSettings,
    source: TracedModel,
    windows: int,
    cluster: Cluster,
    report: Listener,
) -> Plan:
    """Fetch and check the weights, and revise the plan by them and by the windows drawn."""
    source_dtype = source.fetch()
    _report_new_remarks(source.folder, report)
    precisions = replace(plan.precisions, dtype=settings.dtype or source_dtype)
    precisions = _with_carried(precisions, source, plan.target, cluster)
    return replace(plan, precisions=precisions, held_out=range(len(plan.train), windows))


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


def _require_room_to_sample(work: Work, lead: machines.Machine) -> None:
    needed = work.weights * work.float_bytes + sharing.overhead(lead)
    if needed > lead.memory:
        raise DistqError(
            f"--data self needs the whole source on rank 0, {amount(needed)}, and that rank may "
            f"use {amount(lead.memory)}. Give --data a file or a dataset."
        )


def _written(
    settings: QuantizeSettings, folder: ModelFolder, work: Work
) -> list[tuple[Volume, int]]:
    output = Path(settings.mlx_path).expanduser().resolve()
    done = sum(file.stat().st_size for file in places.work_folder(output).rglob("*.safetensors"))
    return [
        (Volume.of(output.parent), forecast.journal_bytes(work) - done),
        (Volume.of(hub_cache()), folder.bytes_to_download()),
    ]


def _announce(
    settings: QuantizeSettings,
    source: TracedModel,
    plan: Plan,
    length: int,
    ranks: int,
    report: Listener,
) -> None:
    network = source.network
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
    for event in forecast.in_words(plan.forecast, plan.sharing, settings.recipe.distill_steps > 0):
        report(event)
    _report_new_remarks(source.folder, report)
    alike: dict[tuple[str, str], list[str]] = {}
    for path, note in plan.precisions.notes.items():
        alike.setdefault((network.local_name(path), note), []).append(path)
    for (name, note), paths in alike.items():
        which = paths[0] if len(paths) == 1 else f"{name} in {len(paths)} blocks"
        report(Notice(f"{which}: {note}."))
