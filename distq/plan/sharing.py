"""Decide which ranks do what, from what they were measured to have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from distq.backend import device
from distq.backend.speed import Speed
from distq.cluster.collectives import Link
from distq.errors import UsageError
from distq.plan import cost, memory
from distq.plan.machines import Machine, slowest_link
from distq.plan.work import Work
from distq.settings import QuantizeSettings
from distq.tracing.network import Splits

_FINEST_SHARE = 6
_COUNTS_AS_EQUAL = 0.75  # a brief measurement is too noisy to tell nearer speeds apart
_WORTH_SWITCHING = 0.95


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """ranks: those that work. shares, rooms and `distilling` count within them.

    rooms: bytes of memory left for streams and caches. for_streams: the streams' part of that.
    blocks_at_once: 1 if all ranks tune each block together. reason: why.
    experts_measured, experts_tuned: how many experts are handled at a time.
    """

    ranks: tuple[int, ...]
    shares: tuple[int, ...]
    rooms: tuple[int, ...]
    for_streams: tuple[int, ...]
    distilling: tuple[int, ...]
    blocks_at_once: int
    reason: str
    experts_measured: int
    experts_tuned: int
    splits: Splits


def overhead(machine: Machine) -> int:
    return machine.resident + device.GROWTH + device.cache_bytes(machine.memory)


def spare_on(machine: Machine, work: Work) -> int:
    """Bytes beyond the least that the job needs. Below 0 if it does not fit."""
    spare = machine.memory - overhead(machine) - memory.needs(work).least
    return spare if work.largest_array <= machine.largest_array else min(spare, -1)


def choose(work: Work, machines: list[Machine], settings: QuantizeSettings) -> Sharing:
    """The job must fit on rank 0."""
    needs = memory.needs(work)
    spare = [spare_on(machine, work) for machine in machines]
    ranks = tuple(rank for rank, room in enumerate(spare) if room >= 0)
    working = [machines[rank] for rank in ranks]
    shares = _shares(machines, ranks, settings.pinned_shares)
    at_once, reason = _blocks_at_once(work, working, shares, settings.parallel)

    # Experts get up to half of the least room, since each further group costs another pass.
    half = min(spare[rank] for rank in ranks) // 2
    experts = max([1, *(one.experts for block in work.blocks for one in block)])
    measured = min(experts, 1 + half // max(needs.measured_expert, 1))
    tuned = min(experts, 1 + half // max(needs.tuned_expert, 1))
    for_experts = max((measured - 1) * needs.measured_expert, (tuned - 1) * needs.tuned_expert)
    fits = [i for i, m in enumerate(working) if overhead(m) + needs.distilling <= m.memory]
    distilling = tuple(fits) if work.recipe.distill_steps and 0 in fits else ()
    extra = [
        max(for_experts, (needs.distilling - needs.least) * (i in distilling))
        for i in range(len(ranks))
    ]
    left = min(spare[rank] - more for rank, more in zip(ranks, extra, strict=True))
    splits, taken = Splits.within(left, needs.whole_head - needs.least, work.head[1])
    extra = [more + taken for more in extra]
    rooms = [int(0.8 * (spare[rank] - more)) for rank, more in zip(ranks, extra, strict=True)]
    streams = [memory.streams(work, share / sum(shares), at_once) * 3 // 2 for share in shares]
    return Sharing(
        ranks=ranks,
        shares=shares,
        rooms=tuple(rooms),
        for_streams=tuple(map(min, rooms, streams)),
        distilling=distilling,
        blocks_at_once=at_once,
        reason=reason,
        experts_measured=measured,
        experts_tuned=tuned,
        splits=splits,
    )


def seconds(
    work: Work, speeds: Sequence[Speed], link: Link | None, blocks_at_once: int
) -> dict[str, float]:
    rounds = -(-work.depth // blocks_at_once)
    tuning = (
        work.batch if blocks_at_once == 1 else len(speeds) * work.depth / rounds / blocks_at_once
    )
    busy = {"tesseraq": tuning, "distillation": work.batch, "files": 1}
    return {
        stage: one.seconds(speeds, link, busy.get(stage, len(speeds)))
        for stage, one in cost.stages(work, blocks_at_once).items()
    }


def _shares(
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


def _blocks_at_once(
    work: Work, machines: list[Machine], shares: tuple[int, ...], mode: str
) -> tuple[int, str]:
    at_once = min(work.depth, max(len(shares), round(sum(shares) / min(shares))), 2 * len(shares))
    if at_once == 1 or not work.recipe.tesseraq_steps:
        return 1, ""
    if mode != "auto":
        return at_once if mode == "blocks" else 1, "as asked"
    speeds, link = [machine.speed for machine in machines], slowest_link(machines)
    data, blocks = (sum(seconds(work, speeds, link, n).values()) for n in (1, at_once))
    assert link is not None
    reason = (
        f"with batches of {work.batch} and a link of {link.bytes_per_second / 1e6:.0f} MB/s, "
        f"blocks would take {blocks / data:.2f} times as long as data"
    )
    return at_once if blocks < _WORTH_SWITCHING * data else 1, reason
