"""Count each stage's arithmetic and traffic, and turn the counts into seconds.

Matmul counts are exact. The factors on elementwise passes and on Python's own time are fitted
to `benchmarks/speed.py`.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from distq.backend.speed import Speed
from distq.cluster.collectives import Link
from distq.methods.tesseraq import HELD_OUT_CHECKS, REACH_OF_HARD_CODES, SOFT_SHARES
from distq.plan.work import BlockShape, SetShape, Work

_OUTPUT_TILE = 768  # typical of an output Gram
_WAITING = 1.2  # each collective waits for whichever rank is slowest just then


@dataclass(frozen=True)
class Cost:
    """passes, host: elements through MLX and NumPy. python: seconds.

    summed: bytes that go through an all-sum or, counted half, an all-gather. waits: collectives.
    """

    flop: float = 0
    passes: float = 0
    host: float = 0
    python: float = 0
    summed: float = 0
    waits: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __rmul__(self, times: float) -> "Cost":
        return Cost(*(times * part for part in astuple(self)))

    def computing(self, speed: Speed) -> float:
        device = self.flop / speed.matmul + self.passes / speed.elementwise
        return device + self.host / speed.host + self.python

    def sent(self, ranks: int) -> float:
        """Bytes from each rank."""
        return 2 * self.summed * (ranks - 1) / ranks

    def seconds(self, speeds: Sequence[Speed], link: Link | None, busy: float) -> float:
        """busy: the most ranks that the work can keep busy."""
        rates = sorted((1 / max(self.computing(speed), 1e-9) for speed in speeds), reverse=True)
        alone = 1 / (sum(rates) * min(1, busy / len(rates)))
        if link is None or len(speeds) == 1:
            return alone
        latency = 4 * link.seconds * math.log2(len(speeds))
        return (
            _WAITING * alone + self.sent(len(speeds)) / link.bytes_per_second + self.waits * latency
        )


def stages(work: Work, blocks_at_once: int) -> dict[str, Cost]:
    """Each stage's cost, over all ranks. Stages are named as the run log times them."""
    recipe, total = work.recipe, defaultdict[str, Cost](Cost)
    for block, count in work.blocks.items():
        for stage, cost in _block(work, block, blocks_at_once).items():
            total[stage] += count * cost
    rows, inputs = work.head
    logits = Cost(2 * work.length * rows * inputs, host=12 * work.length * rows)
    searches = 200 if recipe.range_search else 20
    total["embeddings"] += Cost(passes=searches * work.outer_weights, host=12 * work.outer_weights)
    if work.calibrates_head:
        head = SetShape(inputs, rows, 1, 1, 0)
        total["embeddings"] += _statistics(work, head) + _rounding(work, head, False)
    total["head"] += 2 * work.held_out * (logits + Cost(host=12 * work.length * rows))
    total["head"] += 2 * work.surveyed * logits
    total["distillation"] += recipe.distill_steps * work.batch * 3 * logits
    total["files"] += Cost(host=8 * work.stored_bytes, python=1)
    return {stage: cost for stage, cost in total.items() if cost != Cost()}


def _block(work: Work, block: BlockShape, blocks_at_once: int) -> dict[str, Cost]:
    recipe, forward = work.recipe, _forward(work, block)
    weights = sum(one.weights for one in block)
    reading = Cost(host=2 * weights, python=0.1, summed=work.float_bytes * weights, waits=8)
    cost = defaultdict[str, Cost](Cost)
    cost["source"] = work.windows * forward + reading
    cost["rounding"] = Cost(passes=30 * weights, host=12 * weights, summed=1.5 * weights)
    cost["scoring"] = 1.4 * work.held_out * forward
    cost["advancing"] = work.windows * forward + Cost(passes=20 * weights)
    if recipe.needs_statistics:
        # The passes for statistics and the advance share one forward pass, unless tuning follows.
        cost["statistics"] += work.train * forward
        cost["advancing"] = (1 if recipe.tesseraq_steps else 0.4) * cost["advancing"]
        cost["rounding"] += work.held_out * forward
        for one in block:
            cost["statistics"] += _statistics(work, one)
            cost["rounding"] += _rounding(work, one, recipe.sensitivity and not one.experts)
    if work.surveyed:
        rows = sum(one.rows for one in block if not one.experts)
        grams = rows * min(rows, _OUTPUT_TILE)
        products = Cost(2 * work.length * grams, host=3 * grams)
        cost["survey"] = work.surveyed * (3.4 * forward + products) + 2 * reading
        cost["survey"] += Cost(passes=40 * grams, summed=20 * grams)
    backward = 3.3 * forward + Cost(passes=12 * weights)
    grids = 2 * weights / work.group_size
    if steps := recipe.tesseraq_steps:
        soft = sum(SOFT_SHARES) / len(SOFT_SHARES) * weights
        soft *= REACH_OF_HARD_CODES if recipe.compensation else 1
        cost["tesseraq"] = steps * work.batch * backward + Cost(passes=60 * weights)
        cost["scoring"] += HELD_OUT_CHECKS * work.held_out * forward
        if blocks_at_once == 1:
            cost["tesseraq"] += steps * Cost(summed=2 * (grids + soft), waits=6)
        else:
            windows = min(work.train, steps * work.batch) + work.held_out
            moved = windows * work.window_bytes + weights / 4
            cost["exchange"] = Cost(summed=moved, waits=2 * windows)
            cost["advancing"] += 0.25 * work.windows * forward
    step = work.batch * (backward + forward) + Cost(passes=45 * weights, summed=2 * grids, waits=4)
    cost["distillation"] = recipe.distill_steps * step
    cost["distillation"] += 3 * bool(recipe.distill_steps) * work.held_out * forward
    return cost


def _forward(work: Work, block: BlockShape) -> Cost:
    """One window."""
    length, width = work.length, min((one.inputs for one in block), default=0)
    flop = 2 * length * sum(one.matrix * one.uses for one in block) + 2 * length**2 * width
    passes = 12 * length * sum(one.rows * one.uses for one in block) + length**2 * width / 4
    routed = sum(one.weights for one in block if one.experts)
    python = 1e-3 + 3e-4 * sum(one.experts * one.layers for one in block)
    return Cost(flop, passes + 2 * routed, python=python)


def _statistics(work: Work, one: SetShape) -> Cost:
    corrects = work.recipe.correction and not one.experts
    cells = one.inputs * (0.6 * one.inputs + corrects * min(one.inputs, one.rows))
    held = cells * max(one.experts, 1)
    window = Cost(2 * work.length * one.uses * cells, 6 * work.length * one.inputs, 3 * held, 1e-3)
    return work.train * window + Cost(host=10 * held, summed=8 * held, waits=2)


def _rounding(work: Work, one: SetShape, two_sided: bool) -> Cost:
    recipe, inputs, matrix = work.recipe, one.inputs, one.matrix
    sweeps = 2 * recipe.compensation * (8 if two_sided else 1) * (1 if one.experts else 2)
    flop = inputs**3 / 2 + matrix * inputs * (8 * recipe.compensation + 4 * recipe.correction)
    passes = matrix * (200 * recipe.range_search + 120 * recipe.compensation) + 30 * inputs**2
    cost = Cost(flop, passes, 20 * matrix, sweeps * inputs * 2e-5 + 0.02)
    if recipe.awq and not one.experts:
        cost += Cost(passes=5 * 48 * 200 * inputs * one.layers, python=0.02 * one.layers)
    if recipe.anneal_steps:
        turned = min(inputs, 2048) + two_sided * _OUTPUT_TILE
        cost += (recipe.anneal_steps + 4) * Cost(4 * matrix * turned, 30 * matrix)
        cost += Cost(12 * inputs * min(inputs, 2048) ** 2)
    if one.experts:
        return one.experts * cost + Cost(summed=one.weights / 4)
    return cost + Cost(summed=3.5 * matrix + inputs**2, waits=12 + 16 * two_sided)
