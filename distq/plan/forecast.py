"""The plan that every job starts with, and that `--dry-run` stops at."""

import math
from dataclasses import dataclass, replace

from distq.plan import disks, layouts, memory, sharing
from distq.plan.cost import STEPPING
from distq.plan.disks import DiskPlan, Use
from distq.plan.layouts import Layout
from distq.plan.machines import Machine
from distq.plan.macs import CacheSize, Fit, fitting
from distq.plan.sharing import Sharing
from distq.plan.training import TrainingPlan
from distq.plan.work import Work
from distq.settings import Precision, QuantizeSettings


@dataclass(frozen=True)
class RankPlan:
    """share: 0 if the rank sits the job out."""

    host: str
    share: int
    max_memory_bytes: int
    peak_bytes: int
    spilled_bytes: int
    distills: bool = False


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """layers_estimated: a size target has yet to choose. sent_bytes: from rank 0.

    seconds_alone: on rank 0 by itself. blocks_at_once: the runs that the blocks are cut into.
    fits: the Macs that run the result. cache_bytes: what it then holds of `context` tokens.
    assumed: the rates that were not measured, in words. training: that follows the pass.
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
    training: TrainingPlan | None

    @property
    def pass_seconds(self) -> float:
        return self.seconds - self.seconds_by_stage.get("distillation", 0)

    def require_disk_space(self) -> None:
        disks.require_space(self.disks)


def forecast(
    work: Work,
    chosen: Sharing,
    machines: list[Machine],
    layers: dict[str, Precision],
    written: list[Use],
    cache: CacheSize,
    settings: QuantizeSettings,
    training: TrainingPlan | None,
) -> Forecast:
    """written: what rank 0 stores, besides what it spills."""
    seconds, context = layouts.seconds(work, machines, chosen.layout), settings.context
    alone = sum(layouts.seconds(work, machines, Layout((0,), (1,), (), 1)).values())
    if settings.seconds and (stepping := sum(seconds.get(stage, 0) for stage in STEPPING)):
        whole = sum(seconds.values())
        late = min(max(whole - settings.share_of_the_pass * settings.seconds, 0), stepping)
        seconds |= {one: seconds[one] * (1 - late / stepping) for one in STEPPING if one in seconds}
        alone *= 1 - late / whole
    ranks = [_rank_plan(work, chosen, rank, machine) for rank, machine in enumerate(machines)]
    if training:
        steps = settings.distill_steps if settings.time else work.recipe.distill_steps
        left = (settings.seconds or math.inf) - sum(seconds.values())
        seconds["distillation"] = max(0, min(left, (steps or math.inf) * training.step_seconds))
        alone += seconds["distillation"] * len(training.ranks)
        for one in training.ranks:
            peak = max(ranks[one.rank].peak_bytes, one.peak_bytes)
            spilled_bytes = max(ranks[one.rank].spilled_bytes, one.disk_bytes)
            ranks[one.rank] = replace(
                ranks[one.rank], peak_bytes=peak, spilled_bytes=spilled_bytes, distills=True
            )
    spilled = [(m.spills_to, rank.spilled_bytes) for m, rank in zip(machines, ranks, strict=True)]
    return Forecast(
        layers=layers,
        layers_estimated=work.allocates,
        size_bytes=work.stored_bytes,
        bits_per_weight=8 * work.language_bytes / work.weights,
        seconds=round(sum(seconds.values()), 1),
        seconds_alone=round(alone, 1),
        seconds_by_stage={stage: round(time, 1) for stage, time in seconds.items()},
        sent_bytes=layouts.sent_bytes(work, machines, chosen.layout),
        blocks_at_once=len(chosen.layout.cuts) + 1,
        ranks=ranks,
        fits=fitting(work.stored_bytes, cache),
        context=cache.within(context),
        cache_bytes=cache.bytes_at(cache.within(context)),
        assumed=list(dict.fromkeys(words for m in machines for words in m.assumed)),
        training=training,
        disks=disks.by_volume(written + spilled),
    )


def journal_bytes(work: Work) -> int:
    """The journal, and the checkpoint that is put together beside it."""
    return 2 * work.stored_bytes + work.outer_stored_bytes + work.output_fisher_bytes


def _rank_plan(work: Work, chosen: Sharing, rank: int, machine: Machine) -> RankPlan:
    host, layout = machine.spills_to.host, chosen.layout
    if rank not in layout.ranks:
        return RankPlan(host, 0, machine.memory, machine.resident, 0)
    place, needs = layout.ranks.index(rank), memory.needs(work)
    share, room = chosen.part_of_windows(place), chosen.rooms[place]
    streams = memory.streams(work, share)
    working = (needs.least if chosen.splits.head_rows else needs.whole_head) + max(
        (chosen.experts_measured - 1) * needs.measured_expert,
        (chosen.experts_tuned // work.experts_in_a_run - 1) * needs.tuned_run,
    )
    working += chosen.splits.holds_experts * memory.held_experts(work)
    peak = working + min(room, streams + memory.caches(work, share))
    surveyed = work.depth * work.surveyed * work.window_bytes // layout.leaders
    spilled = max(surveyed * (place < layout.leaders), (streams - room) * 4 // 3, 0)
    spilled += _in_transit(work, layout, place, machine)
    peak += sharing.overhead(machine)
    return RankPlan(host, layout.shares[place], machine.memory, peak, spilled)


def _in_transit(work: Work, layout: Layout, place: int, machine: Machine) -> int:
    """The bytes that wait on a rank's disk, to be sent or used."""
    blocks, waiting = 2, 0
    if layout.by_blocks:
        streams = 1 + layout.ahead if place else len(layout.cuts)
        waiting = streams * work.windows * work.window_bytes
        blocks += len(layout.runs(work.depth).get(place, ())) * (layout.leaders > 1)
    weights = max(work.outer_weights, blocks * work.block_weights // work.depth)
    return waiting + work.float_bytes * weights * (not machine.has_source)
