"""Round one block without gradients, and keep that if it beats plain rounding on held-out text."""

import functools
import math
from dataclasses import replace

import mlx.core as mx

from distq.errors import DistqError
from distq.evaluate import routing
from distq.methods.rounding import Linear
from distq.methods.weights import Unpacked, Weights, cast_floats
from distq.run.timing import timed
from distq.settings import Recipe
from distq.stages import experts, rows, tuning
from distq.stages.context import Context
from distq.stages.linears import Calibration
from distq.stages.observer import BlockObserver
from distq.stages.result import NO_WEIGHTS, BlockResult
from distq.stages.survey import BLOCK_OUTPUT
from distq.stages.targets import Objective, Targets
from distq.tracing.model import StoredBlock
from distq.tracing.streams import Stream


def calibrate(
    targets: Targets, entering: Stream, fishers: Weights, context: Context
) -> BlockResult:
    """entering: the stream that the block is fitted on. fishers: the survey's, by path."""
    block, stacks = targets.block, _stacks(targets.block, context)
    objective = Objective(entering, targets.after, fishers.get(BLOCK_OUTPUT))
    routes = routing.choices(targets.before.only(context.plan.held_out), block.load())
    best = BlockResult(context, objective, stacks, routes)
    packed = _fixed(block, context)
    best = best.or_better("nearest", *_nearest(block, packed, context))
    if not math.isfinite(best.losses["nearest"]):
        context.pack(best.unpacked)  # names the layer, if one does not fit the dtype
        raise DistqError(
            f"Block {entering.index} gives values that are not finite on held-out text. "
            "Check the source's weights, or give it more bits."
        )
    if not context.recipe.needs_statistics:
        return best
    # Plain rounding seldom wins, so it is made again in that case rather than held.
    steps = tuning.finetuning_steps(targets.sets, context)
    best = replace(best, unpacked=NO_WEIGHTS, stored={}, finetuned=steps)

    observer = BlockObserver(targets, entering, context.recipe)
    calibration = Calibration(
        functools.partial(_floats, block, context), fishers, observer, context
    )
    fixed = packed
    for one in targets.sets:
        frozen = {**block.load(), **context.network.load(packed)}
        if steps and one is targets.sets[-2]:
            calibration = tuning.finetune(calibration, targets.sets[-2:], frozen, objective, steps)
        to_round = [p for p in stacks if p in one.linears and p not in context.kept]
        if not one.routed:
            calibration = calibration.with_rounded(one, frozen)
        elif to_round:
            layers = experts.RoutedSet({p: stacks[p] for p in to_round}, one, observer, context)
            done, tokens = layers.rounded({**frozen, **calibration.weights()}, objective.fisher)
            packed = packed | done
            best = replace(best, coverage=best.coverage | {one.linears[0]: tokens})
    unpacked, stored = _completed(block, calibration.unpacked(), packed, context)
    observed, final = calibration.weights(), context.runnable(unpacked.expand())
    is_as_observed = not block.experts and all(
        mx.array_equal(final.pop(name), observed.pop(name)) for name in list(final)
    )
    best = best.or_better(
        "calibrated", unpacked, stored, observer.cached if is_as_observed else None
    )
    if best.kept == "nearest":
        unpacked, stored = _nearest(block, fixed, context)
        return replace(best, unpacked=unpacked, stored=stored)
    return best


def _stacks(block: StoredBlock, context: Context) -> experts.Stacks:
    """The layers of experts that are to be quantized."""
    stacks = {name.removesuffix(".weight"): stack for name, stack in block.experts.items()}
    return {path: stack for path, stack in stacks.items() if path in context.layers}


def _floats(block: StoredBlock, context: Context) -> Weights:
    return context.split_fixed(block.network.expand(block.arrays))[0]


@timed("rounding")
def _fixed(block: StoredBlock, context: Context) -> Weights:
    """What no stage changes, as it is stored: float32 tensors, and the source's few-bit values."""
    fixed, stacks = (
        context.split_fixed(block.network.expand(block.arrays))[1],
        _stacks(block, context),
    )
    for path in context.kept:
        if path in stacks:
            fixed |= experts.round_to_nearest(path, stacks[path], context.grid_finder, context)
        else:
            weight = fixed[f"{path}.weight"].flatten(0, -2)
            rounded = context.grid_finder.nearest(Linear(weight, context.layers[path]))
            fixed |= context.pack(Unpacked({path: rounded}, {}))
    return fixed


def _nearest(block: StoredBlock, fixed: Weights, context: Context) -> tuple[Unpacked, Weights]:
    plain = Unpacked({}, _floats(block, context))
    return _completed(block, plain, fixed, replace(context, recipe=Recipe()))


@timed("rounding")
def _completed(
    block: StoredBlock, unpacked: Unpacked, packed: Weights, context: Context
) -> tuple[Unpacked, Weights]:
    """Round without a Hessian whatever is still plain, and add what is packed already."""
    stored = dict(packed)
    for path, stack in _stacks(block, context).items():
        if f"{path}.weight" not in packed:
            stored |= experts.round_to_nearest(path, stack, context.rounder, context)
    for name, stack in block.experts.items():
        if name not in stored:
            runs = map(stack.expand, stack.runs)
            stored[name] = mx.concatenate([cast_floats(run, context.dtype) for run in runs])
    return rows.round_the_rest(unpacked, context), stored
