"""The bytes that each stage needs on a rank. The factors are fitted to measured peaks."""

from dataclasses import astuple, dataclass

from distq.methods.rounding import WEIGHTS_AT_ONCE
from distq.plan.work import BlockShape, SetShape, Work
from distq.tracing.streams import LOGITS_AT_ONCE
from distq.tracing.window import Peaks

# Float32 for itself, its best value, its gradient twice, and Adam's two sums.
_BYTES_PER_VARIABLE = 24
_BYTES_PER_TUNED_WEIGHT = 26


@dataclass(frozen=True)
class Needs:
    """least: for the job without distillation, with all that can wait on disk there.

    whole_head: the same, if the head is expanded once and not a run of rows at a time.
    measured_expert, tuned_expert: more for each expert that is handled at the same time.
    """

    least: int
    whole_head: int
    distilling: int
    measured_expert: int
    tuned_expert: int


def needs(work: Work) -> Needs:
    routed = [[one for one in block if one.experts] for block in work.blocks]
    measured = max((9 * one.inputs**2 for block in routed for one in block), default=0)
    tuned = _BYTES_PER_TUNED_WEIGHT * max(sum(one.matrix for one in block) for block in routed)
    tuned *= bool(work.recipe.tesseraq_steps)
    outer = work.float_bytes * work.outer_weights + work.outer_stored_bytes
    blocks = max(_block(work, block) for block in work.blocks) + max(measured, tuned)
    rows, inputs = work.head
    run = min(rows, WEIGHTS_AT_ONCE // inputs)
    logits = (32 if work.takes_gradients else 24) * min(LOGITS_AT_ONCE, work.length * rows)
    rounding = _rounding(work, SetShape(inputs, run, 1, 1, 0)) if work.calibrates_head else 0
    # A table's packed runs are held beside their join.
    tables = max(rounding, 32 * run * inputs) + work.outer_stored_bytes // 2
    head, whole_head = (max(10 * count * inputs + logits, tables) for count in (run, rows))
    if work.allocates:  # pricing a table takes all of it
        head = whole_head = whole_head + 4 * rows * inputs
    widest = max(sum(one.weights for one in block) for block in work.blocks)
    variables = _BYTES_PER_VARIABLE * 2 * work.block_weights // work.group_size
    distilling = work.stored_bytes + variables + max(head, 18 * widest + window_of(work).backward)
    distilling += (work.depth + 1) * work.batch * work.window_bytes
    least, whole_head = (outer + max(blocks, one) for one in (head, whole_head))
    return Needs(least, whole_head, outer + distilling, measured, tuned)


def streams(work: Work, share: float, blocks_at_once: int) -> int:
    """What must be kept, in memory or on disk. share: this rank's part of the windows."""
    routed = max(sum(one.weights for one in block if one.experts) for block in work.blocks)
    held = (3 + (blocks_at_once > 1)) * share * work.windows
    if blocks_at_once > 1:
        tuned = min(work.train, work.recipe.tesseraq_steps * work.batch) + work.held_out
        held += 2 * tuned * max(1, share * blocks_at_once)
    return int(held * work.window_bytes) + work.float_bytes * routed


def caches(work: Work, share: float) -> int:
    """What is worth keeping if there is room, and is computed again if not."""
    widths = [[one.inputs for one in block if not one.experts] or [0] for block in work.blocks]
    floats = max(max(w) + work.state * (1 + len(w) * work.recipe.correction) for w in widths)
    return int(4 * floats * work.length * work.windows * share) * work.recipe.needs_statistics


def _block(work: Work, block: BlockShape) -> int:
    dense = sum(one.weights for one in block if not one.experts)
    packed_experts = sum(one.weights for one in block if one.experts)
    window, backward = astuple(window_of(work))
    peaks = [4 * dense + window]
    if work.recipe.needs_statistics:
        for one in block:
            cells = one.inputs * (0.6 * one.inputs + min(one.inputs, one.rows))
            peaks += [4 * dense + 12 * cells + window, _rounding(work, one)]
    if work.recipe.tesseraq_steps:
        peaks.append(_BYTES_PER_TUNED_WEIGHT * dense + backward)
    elif work.surveyed:
        peaks.append(4 * dense + backward)
    return int((work.float_bytes + 3) * dense + packed_experts + max(peaks))


def window_of(work: Work) -> Peaks:
    """Until it is measured, by the layers' outputs alone."""
    rows = max(sum(one.rows * one.uses for one in block) for block in work.blocks)
    outputs = int(4 * work.length * (rows + 4 * work.state))
    return work.window or Peaks(outputs, 3 * outputs)


def _rounding(work: Work, one: SetShape) -> int:
    grams = 6 * one.inputs**2 + 4 * one.inputs * min(one.inputs, one.rows)
    return grams + 16 * one.matrix + 24 * min(one.matrix // 2, WEIGHTS_AT_ONCE)
