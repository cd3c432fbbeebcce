"""Decide which ranks do what, from what they were measured to have."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from distq.backend import device
from distq.errors import UsageError
from distq.plan import layouts, memory
from distq.plan.layouts import Layout
from distq.plan.machines import Machine, slowest_link
from distq.plan.work import Work
from distq.settings import Precision, QuantizeSettings
from distq.tracing.network import Splits

_FINEST_SHARE = 6
_COUNTS_AS_EQUAL = 0.75  # a brief measurement is too noisy to tell nearer speeds apart
_WORTH_CUTTING = 0.8  # each further run of blocks may cost a few percent of KL
_NOTICEABLE_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """rooms count within the layout's ranks.

    reason: why the layout was chosen. slowing: the ranks that it leaves out for their time.
    rooms: bytes of memory left for streams and caches. for_streams: the streams' part of that.
    experts_measured, experts_tuned: how many experts are handled at a time.
    gradient_windows: how many windows a gradient is taken on at once.
    """

    layout: Layout
    reason: str
    slowing: tuple[int, ...]
    rooms: tuple[int, ...]
    for_streams: tuple[int, ...]
    experts_measured: int
    experts_tuned: int
    gradient_windows: int
    splits: Splits

    def part_of_windows(self, place: int) -> float:
        return _part_of_windows(self.layout, place)


@dataclass(frozen=True)
class Begun:
    """What an earlier run of the job chose. launched: how many ranks it had.

    layers, dtype: its precisions, unless it kept none.
    """

    layout: Layout
    launched: int
    experts_measured: int
    experts_tuned: int
    gradient_windows: int
    layers: dict[str, Precision]
    dtype: str | None


def overhead(machine: Machine) -> int:
    return (
        machine.resident + device.GROWTH + device.cache_bytes(machine.memory, machine.speed.on_cpu)
    )


def spare_on(machine: Machine, work: Work) -> int:
    """Bytes beyond the least that the job needs. Below 0 if it does not fit."""
    spare = machine.memory - overhead(machine) - memory.needs(work).least
    return spare if work.largest_array <= machine.largest_array else min(spare, -1)


def choose(
    work: Work, machines: list[Machine], settings: QuantizeSettings, begun: Begun | None = None
) -> Sharing:
    """The job must fit on rank 0."""
    needs = memory.needs(work)
    spare = [spare_on(machine, work) for machine in machines]
    fitting = tuple(rank for rank, room in enumerate(spare) if room >= 0)
    layout, reason = _layout(work, machines, fitting, settings, begun)
    spare = [spare[rank] for rank in layout.ranks]

    # Experts get up to half of the least room, since each further group costs another pass.
    half, run = min(spare) // 2, work.experts_in_a_run
    runs = max(1, -(-work.experts // run))
    measured = min(max(1, work.experts), 1 + half // max(needs.measured_expert, 1))
    tuned = min(runs, 1 + half // max(needs.tuned_run, 1))
    if begun:  # but memory comes first
        measured = min(measured, begun.experts_measured)
        tuned = min(tuned, max(1, begun.experts_tuned // run))
    for_experts = max((measured - 1) * needs.measured_expert, (tuned - 1) * needs.tuned_run)
    holds_experts = 0 < 2 * memory.held_experts(work) < min(spare) - for_experts
    for_experts += holds_experts * memory.held_experts(work)
    a_window = memory.window_of(work).backward * work.takes_gradients
    windows = min(work.together, 1 + (min(spare) - for_experts) // 3 // max(a_window, 1))
    windows = min(windows, begun.gradient_windows) if begun else windows
    at_once = for_experts + (windows - 1) * a_window

    left = min(spare) - at_once
    splits, taken = Splits.within(left, needs.whole_head - needs.least, work.head[1])
    rooms = [int(0.8 * (room - at_once - taken)) for room in spare]
    streams = [memory.streams(work, _part_of_windows(layout, i)) for i in range(len(rooms))]
    return Sharing(
        layout=layout,
        reason=reason,
        slowing=tuple(rank for rank in fitting if rank not in layout.ranks),
        rooms=tuple(rooms),
        for_streams=tuple(map(min, rooms, streams)),
        experts_measured=measured,
        experts_tuned=tuned * run,
        gradient_windows=windows,
        splits=replace(splits, holds_experts=holds_experts),
    )


def _part_of_windows(layout: Layout, place: int) -> float:
    return 1 if layout.by_blocks else layout.shares[place] / sum(layout.shares)


def _layout(
    work: Work,
    machines: list[Machine],
    fitting: tuple[int, ...],
    settings: QuantizeSettings,
    begun: Begun | None,
) -> tuple[Layout, str]:
    """The quickest, unless the job has begun. Leaving a rank out must save a noticeable time."""
    mode, pinned = settings.parallel, settings.pinned_shares
    if begun and mode == "data" and begun.layout.cuts:
        begun = None  # only the first run's blocks were made the exact way, and only they are kept
    if begun and begun.launched == len(machines) and {*begun.layout.ranks} <= {*fitting}:
        return begun.layout.without_idle_ranks(), "as this job began"

    def seconds(layout: Layout) -> float:
        return sum(layouts.seconds(work, machines, layout).values())

    def ways(ranks: tuple[int, ...]) -> Iterator[Layout]:
        together = Layout(ranks, shares_of(machines, ranks, pinned), (), len(ranks))
        if begun:
            together = replace(together, cuts=begun.layout.cuts)
            yield (
                replace(together, leaders=1).without_idle_ranks()
                if together.by_blocks
                else together
            )
        elif mode != "blocks" or min(len(ranks), work.depth) == 1:
            yield together
        if not begun and mode != "data" and min(len(ranks), work.depth) > 1:
            # Two ranks gain nothing from leading together.
            leaders = {1, len(ranks) if len(ranks) > 2 else 1}
            yield min(
                (layouts.by_blocks(work, machines, together, n) for n in leaders), key=seconds
            )

    def best_on(ranks: tuple[int, ...]) -> Layout:
        first, *others = ways(ranks)
        enough = min(_WORTH_CUTTING * seconds(first), seconds(first) - _NOTICEABLE_SECONDS)
        return next((other for other in others if seconds(other) < enough), first)

    best, ranks = best_on(fitting), fitting
    while len(ranks) > 1 and pinned is None:
        worst = min(ranks[:0:-1], key=lambda rank: _worth(machines, ranks, rank))
        ranks = tuple(rank for rank in ranks if rank != worst)
        if seconds(fewer := best_on(ranks)) < seconds(best) - _NOTICEABLE_SECONDS:
            best = fewer
    if begun or mode != "auto":
        return best, "as this job began" if begun else "as asked"
    if len(options := list(ways(best.ranks))) == 1:
        return best, ""
    link = slowest_link([machines[rank] for rank in best.ranks])
    assert link is not None
    return best, (
        f"with a link of {link.bytes_per_second / 1e6:.0f} MB/s, blocks would take "
        f"{seconds(options[1]) / seconds(options[0]):.2f} times as long as data"
    )


def _worth(machines: list[Machine], ranks: tuple[int, ...], rank: int) -> tuple[bool, float]:
    """A sort key that puts the least useful rank first: one on a far slower link, or a slow one."""
    rates = {r: link.bytes_per_second for r in ranks if (link := machines[r].link)}
    return rates[rank] > max(rates.values()) / 3, machines[rank].speed.matmul


def shares_of(
    machines: list[Machine], ranks: tuple[int, ...], pinned: tuple[int, ...] | None
) -> tuple[int, ...]:
    if pinned is not None and len(pinned) != len(machines):
        raise UsageError(
            f"--shares has {len(pinned)} numbers. Give one for each of the {len(machines)} ranks."
        )
    if pinned is None:
        speeds = [machines[rank].speed.matmul for rank in ranks]
        rates = [speed / max(speeds) for speed in speeds]
        shares = [
            _FINEST_SHARE if r >= _COUNTS_AS_EQUAL else max(1, round(r * _FINEST_SHARE))
            for r in rates
        ]
    else:
        shares = [pinned[rank] for rank in ranks]
    return tuple(share // math.gcd(*shares) for share in shares)
