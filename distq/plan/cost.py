"""Count each stage's arithmetic and traffic, and turn the counts into seconds.

Matmul counts are exact. Waits, launches and the host's work follow `benchmarks/census.py`, and
the factors on elementwise passes are fitted to `benchmarks/speed.py`.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from distq.backend.speed import Speed
from distq.cluster.collectives import Link
from distq.methods import admm
from distq.methods.block_finetuning import TRIED_SHARES
from distq.methods.cholesky import widest_panel
from distq.methods.gptq import COLUMNS_IN_A_WAIT, columns_in_a_step
from distq.methods.rounding import (
    REVISIONS,
    ROW_CHUNKS,
    STEPS_THAT_REPLACE,
    WEIGHTS_AT_ONCE,
    WEIGHTS_IN_A_SWEEP,
)
from distq.methods.tesseraq import HELD_OUT_CHECKS, SOFT_SHARES
from distq.plan.work import BlockShape, SetShape, Work

_OUTPUT_TILE = 768  # typical of an output Fisher
_WAITING = 1.08  # each collective waits for whichever rank is slowest just then
_LAUNCHES_A_STEP, _SECONDS_A_COLUMN = 7, 1.2e-5  # of GPTQ; the seconds go to building its graph


@dataclass(frozen=True)
class Cost:
    """Ranks that share windows divide these: flop, passes and host, which are elements through MLX
    and NumPy, and python, in seconds. Each repeats these: own_flop, launches and waits.

    summed: bytes that go through an all-sum or, counted half, an all-gather. meetings: collectives.
    """

    flop: float = 0
    passes: float = 0
    host: float = 0
    python: float = 0
    own_flop: float = 0
    launches: float = 0
    waits: float = 0
    summed: float = 0
    meetings: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{name: part + vars(other)[name] for name, part in vars(self).items()})

    def __rmul__(self, times: float) -> "Cost":
        return Cost(*(times * part for part in vars(self).values()))

    def sent(self, ranks: int) -> float:
        """Bytes from each rank."""
        return 2 * self.summed * (ranks - 1) / ranks

    def seconds(
        self, speeds: Sequence[Speed], link: Link | None = None, busy: float = math.inf
    ) -> float:
        """busy: the most ranks that the work can keep busy."""
        rate = sum(1 / max(self._divided(speed), 1e-9) for speed in speeds)
        computing = 1 / (rate * min(1, busy / len(speeds))) + max(map(self._repeated, speeds))
        if link is None or len(speeds) == 1:
            return computing
        latency = 4 * link.seconds * math.log2(len(speeds))
        sending = self.sent(len(speeds)) / link.bytes_per_second
        return _WAITING * computing + sending + self.meetings * latency

    def _divided(self, speed: Speed) -> float:
        device = self.flop / speed.matmul + self.passes / speed.elementwise
        return device + self.host / speed.host + self.python

    def _repeated(self, speed: Speed) -> float:
        return (
            self.own_flop / speed.matmul + self.launches / speed.launches + self.waits / speed.waits
        )


_SECONDS_A_WEIGHT = 8e-9  # on the host: freeing buffers, checksums and the journal
_PRICING = Cost(python=0.1, waits=35)  # of one layer
Stages = dict[str, Cost]  # named as the run log times them
STEPPING = ("fine-tuning", "tesseraq")  # the stages that --time shortens to keep to the clock


def before_blocks(work: Work) -> Stages:
    searches = 200 if work.recipe.range_search else 20
    tables = Cost(passes=searches * work.outer_weights, summed=work.outer_weights / 2)
    survey = 2 * work.surveyed * _logits(work)
    for block, count in work.blocks.items() if work.surveyed else ():
        rows = sum(one.rows for one in block if not one.experts)
        fishers = rows * min(rows, _OUTPUT_TILE)
        products = Cost(2 * work.length * fishers, 3 * fishers / work.together)
        each = work.surveyed * (
            2.7 * _forward(work, block, work.together) + products
        ) + 2 * _reading(work, block)
        pricing = work.allocates * sum(one.layers for one in block) * _PRICING
        survey += count * (each + pricing + Cost(passes=40 * fishers, summed=12 * fishers))
    if work.calibrates_head and work.is_tied and not work.surveyed:
        survey = work.sampled * _whole(work, work.together)
    return {"embeddings": tables, "survey": survey, "basis": _basis(work)}


def _whole(work: Work, together: int) -> Cost:
    """One window through every block."""
    return sum(
        (count * _forward(work, block, together) for block, count in work.blocks.items()), Cost()
    )


def _basis(work: Work) -> Cost:
    """Rank 0's probe, and the turning of each part whenever it is read."""
    turning = Cost(passes=(30 + 30 * bool(work.surveyed)) * work.weights, waits=60 * work.depth)
    return (work.recipe.rotation and work.may_rotate) * turning


def blocks(work: Work) -> Stages:
    total = defaultdict[str, Cost](Cost)
    for block, count in work.blocks.items():
        for stage, cost in _block(work, block).items():
            total[stage] += count * cost
    return total


def reading(work: Work) -> Cost:
    """Of every block, once."""
    return sum((count * _reading(work, block) for block, count in work.blocks.items()), Cost())


def plain_rounding(weights: int) -> Cost:
    """Of so many, for the baseline."""
    return Cost(passes=30 * weights)


def after_blocks(work: Work) -> Stages:
    rows, inputs = work.head
    head = SetShape(inputs, min(rows, WEIGHTS_AT_ONCE // inputs), 1, 1, 0)
    rounding = _statistics(work, head) + _factorising(head)
    rounding += rows / head.rows * _rounding(work, head, False)
    return {
        "embeddings": work.calibrates_head * rounding,
        "head": 2 * work.held_out * (_logits(work) + Cost(passes=12 * work.length * rows)),
        "files": Cost(host=8 * work.stored_bytes, python=1, waits=60),
    }


def sampling(work: Work) -> Cost:
    """Of text that the model writes, some dozens of windows at a time."""
    each = _whole(work, 1) + _logits(work)
    return work.windows * (2 * each + Cost(passes=work.length * work.weights / 200))


def _block(work: Work, block: BlockShape) -> Stages:
    recipe, forward = work.recipe, _forward(work, block, work.together)
    weights = sum(one.weights for one in block)
    cost = defaultdict[str, Cost](Cost)
    cost["source"] = work.windows * forward + _reading(work, block)
    runs = sum(one.layers * one.experts / work.experts_in_a_run for one in block)
    waits = weights / WEIGHTS_AT_ONCE + 30 + 8 * runs
    cost["rounding"] = Cost(passes=30 * weights, python=_SECONDS_A_WEIGHT * weights, waits=waits)
    cost["scoring"] = 1.4 * work.held_out * forward
    cost["baseline"] = (
        work.held_out * forward + plain_rounding(weights) + Cost(waits=len(block) * 4)
    )
    cost["advancing"] = work.windows * forward + Cost(passes=20 * weights)
    if recipe.needs_statistics:
        # The passes for statistics and the advance share one forward pass, unless tuning follows.
        cost["statistics"] += (not recipe.follows_source) * work.train * forward
        cost["advancing"] = (1 if recipe.tesseraq_steps else 0.4) * cost["advancing"]
        cost["rounding"] += work.held_out * forward
        if any(one.experts for one in block):  # what the block still misses takes a whole pass
            cost["statistics"] += recipe.correction * work.windows * 0.7 * forward
        for one in block:
            cost["statistics"] += _statistics(work, one)
            cost["rounding"] += _factorising(one)
            cost["rounding"] += _rounding(work, one, recipe.sensitivity and not one.experts)
    if recipe.follows_source:
        cost["advancing"] = work.held_out * forward + Cost(passes=20 * weights)
    if finetuned := work.finetuning_steps(block):
        tail = sum(one.weights for one in block[-2:])
        window = _forward(work, block, 1) + 2.3 * _layers(work, block[-2:], 1)
        window += Cost(passes=3 * tail)
        cost["fine-tuning"] = finetuned * (
            work.batch * window + Cost(passes=16 * tail, summed=2 * tail, meetings=4)
        )
        cost["statistics"] += _statistics(work, block[-1]) + work.train * _layers(
            work, block[-2:-1], work.together
        )
        cost["rounding"] += (
            _factorising(block[-1]) + _factorising(block[-2]) + Cost(summed=2 * tail)
        )
        cost["scoring"] += len(TRIED_SHARES) * work.held_out * forward
    if steps := recipe.tesseraq_steps - finetuned:
        soft = sum(SOFT_SHARES) / len(SOFT_SHARES) * weights * (not recipe.compensation)
        backward = 3.3 * _forward(work, block, 1) + Cost(passes=12 * weights)
        averaging = Cost(summed=2 * (2 * weights / work.group_size + soft), meetings=6)
        cost["tesseraq"] = steps * (work.batch * backward + averaging) + Cost(passes=60 * weights)
        cost["scoring"] += HELD_OUT_CHECKS * work.held_out * forward
    return cost


def _reading(work: Work, block: BlockShape) -> Cost:
    """Reading a block, with its checksum and the probes of its wiring."""
    stored = work.float_bytes * sum(one.weights for one in block)
    return Cost(host=4 * stored, python=0.05, waits=20, meetings=8)


def _logits(work: Work) -> Cost:
    rows, inputs = work.head
    return Cost(2 * work.length * rows * inputs, 12 * work.length * rows)


def _forward(work: Work, block: BlockShape, together: int) -> Cost:
    """One window's forward pass, when `together` windows make a batch."""
    scores = work.length**2 * min((one.inputs for one in block), default=0)
    return _layers(work, block, together) + Cost(2 * scores, scores / 4)


def _layers(work: Work, block: BlockShape, together: int) -> Cost:
    """The same without attention."""
    padded = sum(one.matrix * one.uses * (1.25 if one.experts else 1) for one in block)
    flop = 2 * work.length * padded
    passes = 10 * work.length * sum(one.rows * one.uses for one in block)
    runs = sum(one.layers * one.experts / work.experts_in_a_run for one in block)
    expanding = 2 * sum(one.weights for one in block if one.experts)
    return Cost(flop, passes) + 1 / together * Cost(0, expanding, 0, 1e-3 + 2e-4 * runs, waits=2)


def _statistics(work: Work, one: SetShape) -> Cost:
    # Of a mixture, only the last layer has asymmetric calibration for each expert.
    corrects = work.recipe.correction and (not one.experts or one.rows == work.state)
    cells = one.inputs * (0.6 * one.inputs + corrects * min(one.inputs, one.rows))
    held, batches = cells * max(one.experts, 1), work.train / work.together
    window = Cost(2 * work.length * one.uses * cells, 10 * work.length * one.uses * one.inputs)
    # An expert's sums go to its owner alone.
    totals = Cost(passes=12 * held, summed=(2 if one.experts else 4) * held, meetings=2)
    return work.train * window + batches * Cost(passes=2 * held, waits=2) + totals


def _factorising(one: SetShape) -> Cost:
    widest = widest_panel(bool(one.experts))
    panels = 2 ** math.ceil(math.log2(max(one.inputs / widest, 1)))
    each = Cost(passes=30 * one.inputs**2, host=40 * one.inputs**2 / panels)
    flop, waits = one.inputs**3 / 2, (3 * panels + 12) * (_sweeps(one) if one.experts else 1)
    if one.experts:
        return one.experts * (each + Cost(flop)) + Cost(waits=waits)
    return each + Cost(own_flop=flop, waits=waits)


def _sweeps(one: SetShape) -> int:
    return -(-one.weights // WEIGHTS_IN_A_SWEEP)


def _rounding(work: Work, one: SetShape, two_sided: bool) -> Cost:
    recipe, inputs, weights = work.recipe, one.inputs, one.weights
    corrects = recipe.correction and not one.experts
    is_plain = recipe.anneal_steps >= STEPS_THAT_REPLACE
    revisions, chunks = (0, 1) if is_plain else (REVISIONS, ROW_CHUNKS * two_sided)
    columns = (1 + revisions) * inputs * recipe.compensation * max(_sweeps(one), chunks)
    cost = Cost(
        weights * inputs * ((1 + 3 * revisions) * recipe.compensation + 4 * corrects),
        weights * (200 * recipe.range_search + (100 + 150 * revisions) * recipe.compensation),
        python=_SECONDS_A_COLUMN * columns,
        launches=(_LAUNCHES_A_STEP / columns_in_a_step(inputs) + 1) * columns,
        waits=columns / COLUMNS_IN_A_WAIT
        + recipe.range_search * weights / WEIGHTS_AT_ONCE / 4
        + 12,
    )
    if recipe.awq and not one.experts:
        cost += Cost(passes=5 * 48 * 200 * inputs * one.layers, waits=3 * one.layers)
    if recipe.anneal_steps:
        band = min(inputs, admm.WIDEST_BAND)
        width = band + two_sided * 2 * _OUTPUT_TILE
        waits = weights / admm.WEIGHTS_IN_A_STEP / admm.STEPS_IN_A_WAIT
        cost += (recipe.anneal_steps + 2) * Cost(2 * weights * width, 32 * weights, waits=waits)
        inverting = _factorising(replace(one, inputs=band)) + Cost(
            2 * band**3 * max(one.experts, 1)
        )
        cost += inputs / band * inverting
    gathered = weights / 4 if one.experts else weights * (1.6 if recipe.tesseraq_steps else 0.6)
    return cost + Cost(summed=gathered, meetings=12)
