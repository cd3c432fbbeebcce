"""The plan that every job starts with, and that `--dry-run` stops at."""

from collections import defaultdict
from dataclasses import dataclass, replace

from distq.errors import DistqError
from distq.events import amount
from distq.plan import layouts, memory, sharing
from distq.plan.layouts import Layout
from distq.plan.machines import Machine, Volume
from distq.plan.macs import CacheSize, Fit, fitting
from distq.plan.sharing import Sharing
from distq.plan.work import Work
from distq.settings import Precision


@dataclass(frozen=True)
class RankPlan:
    """share: 0 if the rank sits the job out."""

    host: str
    share: int
    max_memory_bytes: int
    peak_bytes: int
    spilled_bytes: int
    distills: bool


@dataclass(frozen=True)
class DiskPlan:
    host: str
    path: str
    needed_bytes: int
    free_bytes: int | None  # None on a machine that is not here


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """layers_estimated: a size target has yet to choose. sent_bytes: from rank 0.

    seconds_alone: on rank 0 by itself. blocks_at_once: the runs that the blocks are cut into.
    fits: the Macs that run the result. cache_bytes: what it then holds of `context` tokens.
    assumed: the rates that were not measured, in words.
    """

    layers: dict[str, Precision]
    layers_estimated: bool
    size_bytes: int
    bits_per_weight: float
    seconds: float
    seconds_alone: float
    seconds_by_stage: dict[str, float]
    sent_bytes: int
    blocks_at_once: int
    ranks: list[RankPlan]
    disks: list[DiskPlan]
    fits: list[Fit]
    context: int
    cache_bytes: int
    assumed: list[str]

    def require_disk_space(self) -> None:
        for disk in self.disks:
            if disk.free_bytes is not None and disk.needed_bytes > disk.free_bytes:
                raise DistqError(
                    f"This job needs {amount(disk.needed_bytes)} at {disk.path} on {disk.host}, "
                    f"where {amount(disk.free_bytes)} is free. Free some space, or move "
                    "--mlx-path, --work-dir or HF_HOME to another volume."
                )


def forecast(
    work: Work,
    chosen: Sharing,
    machines: list[Machine],
    layers: dict[str, Precision],
    written: list[tuple[Volume, int]],
    cache: CacheSize,
    context: int,
) -> Forecast:
    """written: what rank 0 stores, besides what it spills."""
    if not chosen.distilling:
        work = replace(work, recipe=replace(work.recipe, distill_steps=0))
    seconds = layouts.seconds(work, machines, chosen.layout)
    ranks = [_rank_plan(work, chosen, rank, machine) for rank, machine in enumerate(machines)]
    spilled = [(m.spills_to, rank.spilled_bytes) for m, rank in zip(machines, ranks, strict=True)]
    volumes: dict[tuple[str, int], list[tuple[Volume, int]]] = defaultdict(list)
    for volume, size in written + spilled:
        if size > 0:
            volumes[volume.host, volume.device].append((volume, size))
    return Forecast(
        layers=layers,
        layers_estimated=work.allocates,
        size_bytes=work.stored_bytes,
        bits_per_weight=8 * work.language_bytes / work.weights,
        seconds=round(sum(seconds.values()), 1),
        seconds_alone=round(
            sum(layouts.seconds(work, machines, Layout((0,), (1,), (), 1)).values()), 1
        ),
        seconds_by_stage={stage: round(time, 1) for stage, time in seconds.items()},
        sent_bytes=layouts.sent_bytes(work, machines, chosen.layout),
        blocks_at_once=len(chosen.layout.cuts) + 1,
        ranks=ranks,
        fits=fitting(work.stored_bytes, cache),
        context=cache.within(context),
        cache_bytes=cache.bytes_at(cache.within(context)),
        assumed=list(dict.fromkeys(words for m in machines for words in m.assumed)),
        disks=[
            DiskPlan(first.host, first.path, sum(size for _, size in uses), first.free_bytes)
            for uses in volumes.values()
            for first, _ in uses[:1]
        ],
    )


def journal_bytes(work: Work) -> int:
    """The journal, and the checkpoint that is put together beside it."""
    distilled = work.stored_bytes + 64 * work.block_weights // work.group_size
    kept = (
        work.outer_stored_bytes
        + work.output_fisher_bytes
        + distilled * bool(work.recipe.distill_steps)
    )
    return 2 * work.stored_bytes + kept


def _rank_plan(work: Work, chosen: Sharing, rank: int, machine: Machine) -> RankPlan:
    host, layout = machine.spills_to.host, chosen.layout
    if rank not in layout.ranks:
        return RankPlan(host, 0, machine.memory, machine.resident, 0, False)
    place, needs = layout.ranks.index(rank), memory.needs(work)
    share, room = chosen.part_of_windows(place), chosen.rooms[place]
    streams = memory.streams(work, share)
    working = (needs.least if chosen.splits.head_rows else needs.whole_head) + max(
        (chosen.experts_measured - 1) * needs.measured_expert,
        (chosen.experts_tuned // work.experts_in_a_run - 1) * needs.tuned_run,
    )
    working += chosen.splits.holds_experts * memory.held_experts(work)
    peak = working + min(room, streams + memory.caches(work, share))
    if distills := place in chosen.distilling:
        own = (
            memory.spread_distilling(work, len(chosen.distilling))
            if chosen.spreads
            else needs.distilling
        )
        peak = max(peak, own + min(room, streams))
    surveyed = work.depth * work.surveyed * work.window_bytes // layout.leaders
    spilled = max(surveyed * (place < layout.leaders), (streams - room) * 4 // 3, 0)
    spilled += _in_transit(work, layout, place, machine)
    peak += sharing.overhead(machine)
    return RankPlan(host, layout.shares[place], machine.memory, peak, spilled, distills)


def _in_transit(work: Work, layout: Layout, place: int, machine: Machine) -> int:
    """The bytes that wait on a rank's disk, to be sent or used."""
    blocks, waiting = 2, 0
    if layout.by_blocks:
        waiting = work.windows * work.window_bytes * (1 if place else len(layout.cuts))
        blocks += len(layout.runs(work.depth).get(place, ())) * (layout.leaders > 1)
    weights = max(work.outer_weights, blocks * work.block_weights // work.depth)
    return waiting + work.float_bytes * weights * (not machine.has_source)
