"""Plan a job from the model's config and the machines, and refuse one that cannot fit."""

from dataclasses import dataclass, replace
from pathlib import Path

from distq.calibration.corpus import window_length
from distq.checkpoint import places
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Info, Listener, Notice, amount
from distq.forecast import layout, machines, summary
from distq.forecast.layout import Layout
from distq.forecast.machines import Volume
from distq.forecast.summary import Forecast
from distq.forecast.work import Work, describe
from distq.models.folder import ModelFolder, hub_cache
from distq.models.shared import SharedModel
from distq.plan import Plan, layer_bytes, make_plan
from distq.settings import QuantizeSettings
from distq.stages.text import samples_the_model


@dataclass(frozen=True)
class Planned:
    source: SharedModel
    plan: Plan
    work: Work
    layout: Layout
    forecast: Forecast


def plan_job(
    settings: QuantizeSettings, folder: ModelFolder, cluster: Cluster, report: Listener
) -> Planned:
    source = SharedModel(folder, settings.trust_remote_code, cluster)
    network, target = source.network, settings.target_bytes(source.network.weight_count)
    plan = make_plan(network, settings, settings.dtype or folder.declared_dtype)
    plan = with_all_that_is_stored(plan, source, settings, cluster)
    guess = plan.guessed(target, network)
    length = window_length(folder, settings.sequence_length, settings.default_sequence_length)
    work = describe(network, guess, settings, length, layer_bytes(1, None, folder.declared_dtype))
    measured = machines.measure(settings, cluster)
    if samples_the_model(settings):
        _require_room_to_sample(work, measured[0])
    chosen = cluster.lead(lambda: layout.choose(work, measured, settings))
    written = cluster.lead(lambda: _written(settings, folder, work))
    forecast = summary.forecast(work, chosen, measured, guess.precisions, written)
    planned = Planned(source, plan, work, chosen, forecast)
    _announce(settings, planned, cluster.size, report)
    forecast.require_disk_space()
    return planned


def with_all_that_is_stored(
    plan: Plan, source: SharedModel, settings: QuantizeSettings, cluster: Cluster
) -> Plan:
    """Count what is carried over, as far as that is known, and check the size target."""
    files = source.files
    carried, twice = cluster.lead(
        lambda: (files.carried_bytes(plan.dtype), frozenset(files.copies.values()))
    )
    plan = replace(plan, carried_bytes=carried, twice=twice)
    if (target := settings.target_bytes(source.network.weight_count)) is not None:
        plan.check_reaches(target, source.network)
    return plan


def report_new_remarks(folder: ModelFolder, report: Listener) -> None:
    while folder.remarks:
        report(Notice(folder.remarks.pop(0)))


def _require_room_to_sample(work: Work, lead: machines.Machine) -> None:
    needed = work.weights * work.float_bytes + layout.overhead(lead)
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
        (Volume.of(output.parent), summary.journal_bytes(work) - done),
        (Volume.of(hub_cache()), folder.bytes_to_download()),
    ]


def _announce(settings: QuantizeSettings, planned: Planned, ranks: int, report: Listener) -> None:
    plan, network = planned.plan, planned.source.network
    width = "mixed precision" if plan.choices else f"{settings.bits} bits"
    report(
        Info(
            f"Quantizing {settings.model} ({network.depth} blocks) to {width} "
            f"with preset {settings.preset} on {ranks} rank{'s' * (ranks > 1)}."
        )
    )
    for event in summary.in_words(
        planned.forecast, planned.layout, bool(settings.recipe.distill_steps)
    ):
        report(event)
    report_new_remarks(planned.source.folder, report)
    alike: dict[tuple[str, str], list[str]] = {}
    for path, note in plan.notes.items():
        alike.setdefault((network.local_name(path), note), []).append(path)
    for (name, note), paths in alike.items():
        which = paths[0] if len(paths) == 1 else f"{name} in {len(paths)} blocks"
        report(Notice(f"{which}: {note}."))
