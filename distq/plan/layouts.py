"""The ways in which ranks can share a job, and how long each takes.

By windows, all ranks work on one block. By blocks, each takes a run of blocks through every stage:
the source's stream is forwarded to where each run starts, and rank 0 has the last run.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from distq.backend.speed import Speed
from distq.plan import cost
from distq.plan.machines import Machine, slowest_link
from distq.plan.work import Work


@dataclass(frozen=True)
class Layout:
    """ranks: those that work. shares: of the windows, among them.

    cuts: the blocks at which a run starts again from the source's stream.
    leaders: all of the ranks, or rank 0 alone. They do what comes before the blocks.
    ahead: while rank 0 does that, the others forward the source's stream and the baseline's.
        Else the leaders do.
    """

    ranks: tuple[int, ...]
    shares: tuple[int, ...]
    cuts: tuple[int, ...]
    leaders: int
    ahead: bool = False

    @property
    def by_blocks(self) -> bool:
        """A job that was cut for more ranks than it now has takes its runs in turn."""
        return 0 < len(self.cuts) < len(self.ranks)

    @property
    def forwarders(self) -> range:
        """Those that take the source's stream to the start of each run."""
        return range(1, len(self.ranks)) if self.ahead else range(self.leaders)

    def without_idle_ranks(self) -> "Layout":
        """A job that resumes by blocks may now have more ranks than runs."""
        count = len(self.cuts) + 1 if self.by_blocks else len(self.ranks)
        return Layout(self.ranks[:count], self.shares[:count], self.cuts, min(self.leaders, count))

    def runs(self, depth: int) -> dict[int, range]:
        """By owner, in forward order."""
        owners = (*range(1, len(self.cuts) + 1), 0)
        edges = itertools.pairwise((0, *self.cuts, depth))
        return {owner: range(*pair) for owner, pair in zip(owners, edges, strict=True)}


def seconds(work: Work, machines: Sequence[Machine], layout: Layout) -> dict[str, float]:
    """By stage."""
    working = [machines[rank] for rank in layout.ranks]
    link, speeds = slowest_link(working), [machine.speed for machine in working]
    leaders = speeds[: layout.leaders]
    total = defaultdict[str, float](float)
    for stage, one in cost.before_blocks(work).items():
        total[stage] += one.seconds(leaders, link)
    if _lack_the_source(working[: layout.leaders]) and link:  # a survey reads the blocks twice
        moved = work.float_bytes * work.outer_weights + 2 * bool(work.surveyed) * _weights(work)
        total["exchange"] += moved / link.bytes_per_second
    blocks = cost.blocks(work)
    if layout.by_blocks:
        ends = _Timeline(work, working, layout).ends(layout.runs(work.depth))
        own = len(layout.runs(work.depth)[0]) / work.depth
        stages = {stage: own * one.seconds(speeds[:1]) for stage, one in blocks.items()}
        total["head"] += work.held_out / work.windows * blocks["source"].seconds(speeds[:1])
        least = _from_rank_0(work, working, layout) / link.bytes_per_second if link else 0
        total["exchange"] += max(*ends, least) - sum(stages.values())
    else:
        busy = {"tesseraq": work.batch, "fine-tuning": work.batch}
        stages = {
            s: one.seconds(speeds, link, busy.get(s, len(speeds))) for s, one in blocks.items()
        }
        if _lack_the_source(working) and link:
            total["exchange"] += _weights(work) / link.bytes_per_second
    for stage, time in stages.items():
        total[stage] += time
    for stage, one in cost.after_blocks(work).items():
        alone = layout.by_blocks or stage == "files"
        total[stage] += one.seconds(speeds[:1] if alone else speeds, link)
    return {stage: time for stage, time in total.items() if time > 1e-6}


def sent_bytes(work: Work, machines: Sequence[Machine], layout: Layout) -> int:
    """From rank 0, which sends the most."""
    working = [machines[rank] for rank in layout.ranks]
    together = list(cost.before_blocks(work).values())
    if not layout.by_blocks:
        together += [*cost.blocks(work).values(), *cost.after_blocks(work).values()]
    sent = sum(one.sent(layout.leaders) for one in together)
    if _lack_the_source(working[: layout.leaders]):
        sent += work.float_bytes * work.outer_weights + 2 * bool(work.surveyed) * _weights(work)
        sent += _weights(work) * (not layout.by_blocks)
    return int(sent + (_from_rank_0(work, working, layout) if layout.by_blocks else 0))


def by_blocks(work: Work, machines: Sequence[Machine], together: Layout, leaders: int) -> Layout:
    """Runs that end at about the same time. They rest on counts and shares, and on no timing."""
    count = min(len(together.ranks), work.depth)
    uncut = Layout(together.ranks[:count], together.shares[:count], (), min(leaders, count))
    typical, most = machines[0].speed.typical, max(uncut.shares)
    like = [replace(machines[0], speed=_slowed(typical, s / most), link=None) for s in uncut.shares]
    ways = [uncut]
    if uncut.leaders == 1 and not _lack_the_source([machines[rank] for rank in uncut.ranks]):
        ways.append(replace(uncut, ahead=True))
    return min((_cut(work, like, way) for way in ways), key=lambda found: found[1])[0]


def _cut(work: Work, machines: Sequence[Machine], uncut: Layout) -> tuple[Layout, float]:
    """The layout with its best cuts, and when its last run ends."""
    timeline, count = _Timeline(work, machines, uncut), len(uncut.ranks)

    def layout(lengths: list[int]) -> Layout:
        return replace(uncut, cuts=tuple(itertools.accumulate(lengths[:-1])))

    def lateness(lengths: list[int]) -> list[float]:
        return sorted(timeline.ends(layout(lengths).runs(sum(lengths))), reverse=True)

    def longer(lengths: list[int], run: int, by: int = 1) -> list[int]:
        return [length + by * (i == run) for i, length in enumerate(lengths)]

    lengths = [1] * count
    for _ in range(work.depth - count):
        lengths = min((longer(lengths, run) for run in range(count)), key=lateness)
    while True:  # a longer run delays those after it, which the steps above could not foresee
        pairs = itertools.permutations(range(count), 2)
        moves = [longer(longer(lengths, to), of, -1) for to, of in pairs if lengths[of] > 1]
        if (best := min([lengths, *moves], key=lateness)) is lengths:
            return layout(lengths), lateness(lengths)[0]
        lengths = best


class _Timeline:
    """Predicts when each run of blocks ends, from the mean seconds that a block takes.

    Its clock starts once the leaders have done what comes before the blocks.
    """

    def __init__(self, work: Work, machines: Sequence[Machine], layout: Layout) -> None:
        blocks, link, leaders = cost.blocks(work), slowest_link(machines), layout.leaders
        speeds, rate = [m.speed for m in machines], link.bytes_per_second if link else math.inf
        baseline = blocks.pop("baseline")  # it goes with the forwarding, and through rank 0's run
        whole = sum(blocks.values(), cost.Cost())
        self._layout, self._transfer = layout, work.windows * work.window_bytes / rate
        self._fetch = [
            (0 if m.has_source or leaders > 1 else _weights(work) / work.depth / rate)
            for m in machines
        ]
        self._block = [
            (whole + (rank == 0) * baseline).seconds([speed]) / work.depth
            for rank, speed in enumerate(speeds)
        ]
        fetching = _lack_the_source(machines[:leaders]) * _weights(work) / rate
        if layout.ahead:  # each worker rounds every block, for its share of the baseline's windows
            leading = cost.reading(work).seconds(speeds[:1])
            rounding = cost.plain_rounding(work.block_weights).seconds(speeds[1:2])
            ahead = (blocks["source"] + baseline).seconds(speeds[1:]) + rounding
        else:
            leading = blocks["source"].seconds(speeds[:leaders], link)
            leading, ahead = leading + baseline.seconds(speeds[:1]), 0
        self._leading, self._ahead = max(leading, fetching) / work.depth, ahead / work.depth
        self._head_start = sum(c.seconds(speeds[:1]) for c in cost.before_blocks(work).values())

    def ends(self, runs: dict[int, range]) -> list[float]:
        layout, found = self._layout, []
        late = max(0, self._ahead * runs[0].start + self._transfer - self._head_start)
        for owner, run in runs.items():
            start = self._leading * (runs[0].start if layout.leaders > 1 else run.start)
            start += late if layout.ahead else self._transfer * bool(owner and run.start)
            start += self._fetch[owner]
            found.append(start + len(run) * max(self._block[owner], self._fetch[owner]))
        return found


def _lack_the_source(machines: Sequence[Machine]) -> bool:
    return not all(machine.has_source for machine in machines)


def _weights(work: Work) -> int:
    return work.float_bytes * work.block_weights


def _from_rank_0(work: Work, working: Sequence[Machine], layout: Layout) -> float:
    """The bytes that the other ranks' runs need."""
    runs = [(owner, run) for owner, run in layout.runs(work.depth).items() if owner]
    is_passed_on = layout.leaders > 1 and _lack_the_source(working)
    blocks = sum(len(run) for owner, run in runs if is_passed_on or not working[owner].has_source)
    fishers = work.output_fisher_bytes * layout.cuts[-1] / work.depth
    streams = (len(runs) - 1) * work.windows * work.window_bytes / layout.leaders
    return blocks * _weights(work) / work.depth + fishers + streams * (not layout.ahead)


def _slowed(speed: Speed, share: float) -> Speed:
    return replace(speed, matmul=share * speed.matmul, elementwise=share * speed.elementwise)
