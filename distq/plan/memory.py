"""The bytes that each stage needs on a rank. The factors are fitted to measured peaks."""

import math
from dataclasses import dataclass

from distq.methods.rounding import WEIGHTS_AT_ONCE, WEIGHTS_IN_A_SWEEP
from distq.plan.work import BlockShape, SetShape, Work
from distq.tracing.streams import LOGITS_AT_ONCE
from distq.tracing.window import Peaks

_BYTES_PER_TUNED_WEIGHT = 26
_MOST_DISTINCT = 100  # times the root of a text's tokens (Heaps' law), and ample for prose and code


@dataclass(frozen=True)
class Needs:
    """least: with all that can wait on disk there.

    whole_head: the same, if the head is expanded once and not a run of rows at a time.
    measured_expert, tuned_run: more for each expert, or run of them, that is handled at once.
    """

    least: int
    whole_head: int
    measured_expert: int
    tuned_run: int


def needs(work: Work) -> Needs:
    routed = [[one for one in block if one.experts] for block in work.blocks]
    each = (16 * one.inputs**2 + 36 * one.matrix for block in routed for one in block)
    measured = max(each, default=0) * work.recipe.needs_statistics
    tuned = _BYTES_PER_TUNED_WEIGHT * max(sum(one.matrix for one in block) for block in routed)
    tuned *= work.experts_in_a_run * bool(work.recipe.tesseraq_steps)
    # Other outputs' tables have at most 9 bits a weight.
    outer = work.float_bytes * work.outer_weights + work.outer_stored_bytes
    outer += (work.outputs - 1) * work.outer_weights * 9 // 8
    # While blocks are quantized, a table has only the rows that the windows look up.
    looked_up = min(1, _MOST_DISTINCT * math.sqrt(work.windows * work.length) / work.head[0])
    blocks = max(_block(work, block) for block in work.blocks) + max(measured, tuned)
    blocks += int(outer * looked_up / (1 if work.is_tied else 2)) - outer
    blocks = max(blocks, *(_surveying(work, block) for block in work.blocks))
    if work.recipe.rotation and work.may_rotate:  # the tables in both bases, and one being joined
        blocks = max(blocks, 3 * work.float_bytes * work.outer_weights // 2)
    rows, inputs = work.head
    run = min(rows, WEIGHTS_AT_ONCE // inputs)
    logits = (32 if work.takes_gradients else 24) * min(LOGITS_AT_ONCE, work.length * rows)
    rounding = _rounding(work, SetShape(inputs, run, 1, 1, 0)) if work.calibrates_head else 0
    # A table's packed runs are held beside their join.
    tables = max(rounding, 32 * run * inputs) + work.outer_stored_bytes // 2
    head, whole_head = (max(10 * count * inputs + logits, tables) for count in (run, rows))
    least, whole_head = (outer + max(blocks, one) for one in (head, whole_head))
    return Needs(least, whole_head, measured, tuned)


def streams(work: Work, share: float) -> int:
    """What must be kept, in memory or on disk. share: this rank's part of the windows."""
    return (
        int((3 + work.outputs) * share * work.windows * work.window_bytes)
        + (1 + work.outputs) * work.held_out * work.window_bytes  # the baselines'
        + work.float_bytes * work.expert_weights
    )


def held_experts(work: Work) -> int:
    """A block's experts ready to run, as the source and as the checkpoint have them."""
    return 2 * work.compute_bytes * work.expert_weights


def caches(work: Work, share: float) -> int:
    """What is worth keeping if there is room, and is computed again if not."""
    widths = [[one.inputs for one in block if not one.experts] or [0] for block in work.blocks]
    floats = max(max(w) + work.state * (1 + len(w) * work.recipe.correction) for w in widths)
    floats += max(map(sum, widths)) * (work.recipe.follows_source or work.outputs > 1)
    return (
        int(work.compute_bytes * floats * work.length * work.windows * share)
        * work.recipe.needs_statistics
    )


def _block(work: Work, block: BlockShape) -> int:
    dense = sum(one.weights for one in block if not one.experts)
    packed_experts = sum(one.weights for one in block if one.experts)
    run = work.experts_in_a_run * max((one.matrix for one in block if one.experts), default=0)
    forward, backward = window_of(work).forward, window_of(work).backward
    # A measured window includes a run of one layer's experts, which a batch needs only once.
    window = forward + (work.together - 1) * max(forward - 2 * run * bool(work.window), 0) + 6 * run
    peaks = [4 * dense + window]
    if work.recipe.needs_statistics:
        for one in block:
            cells = one.inputs * (0.6 * one.inputs + min(one.inputs, one.rows))
            peaks += [4 * dense + int(10 * cells) + window]
            peaks += [] if one.experts else [_rounding(work, one)]
    if work.recipe.tesseraq_steps:
        peaks.append(_BYTES_PER_TUNED_WEIGHT * dense + backward)
    if work.finetuning_steps(block):  # the aims, old and new, are held through the rounding too
        tail = sum(one.weights for one in block[-2:])
        peaks = [
            max(peaks) + 4 * tail,
            4 * dense + 32 * tail + 4 * block[-2].inputs ** 2 + backward,
        ]
    return int((work.float_bytes + 3) * dense + packed_experts + max(peaks))


def _surveying(work: Work, block: BlockShape) -> int:
    """Also a tied table's pass to the head."""
    dense = sum(one.weights for one in block if not one.experts)
    run = work.experts_in_a_run * max((one.matrix for one in block if one.experts), default=0)
    sides = sum(2 * one.rows + one.layers * one.inputs for one in block)
    tiles = 16 * sides * min(work.state, 1024) * bool(work.surveyed)
    window = window_of(work).backward if work.surveyed else work.together * window_of(work).forward
    return (work.float_bytes + 4) * dense + 6 * run + tiles + window


def window_of(work: Work) -> Peaks:
    """A window's peak memory. Until that is measured, it is estimated from the layers' outputs."""
    rows = max(sum(one.rows * one.uses for one in block) for block in work.blocks)
    outputs = int(4 * work.length * (rows + 4 * work.state))
    return work.window or Peaks(outputs, 3 * outputs)


def _rounding(work: Work, one: SetShape) -> int:
    hessians = 10 * one.inputs**2 + 4 * one.inputs * min(one.inputs, one.rows)
    return hessians + 16 * one.matrix + 16 * min(one.matrix, WEIGHTS_IN_A_SWEEP)
