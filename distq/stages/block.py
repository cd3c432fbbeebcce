"""Quantize one block: each stage in turn, keeping the best on held-out windows."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from distq.errors import DistqError
from distq.events import Progress
from distq.methods import descent, tesseraq
from distq.methods.draft import Draft, Weights, cast_floats
from distq.models.call import Steer
from distq.settings import Recipe
from distq.stages import experts
from distq.stages.calibrate import Calibration
from distq.stages.context import Context
from distq.stages.observer import BlockObserver
from distq.stages.outcome import Outcome, Version
from distq.stages.targets import Objective, Targets

Known = Callable[[int], Steer]  # by window, results inside the block that need no computing again


def calibrate_block(
    context: Context, targets: Targets, objective: Objective, grams: Weights
) -> tuple[Outcome, Known | None]:
    """The better of round-to-nearest and the gradient-free stages."""
    index = objective.entering.index
    nearest = _completed(context, targets, Draft({}, _tunable(context, targets)), {}, Recipe())
    best = Outcome(nearest, {"nearest": nearest.score(context, objective)}, "nearest")
    if not math.isfinite(best.losses["nearest"]):
        context.pack(nearest.draft)  # names the layer, if one does not fit the dtype
        raise DistqError(
            f"Block {index} gives values that are not finite on held-out text. "
            "Check the source's weights, or give it more bits."
        )
    if not context.recipe.needs_statistics:
        return best, None
    # It seldom wins, so it is made again in that case rather than held.
    best = replace(best, version=Version(Draft({}, {}), {}))
    del nearest

    observer = BlockObserver(context, targets, objective.entering)
    calibration = Calibration(context, functools.partial(_tunable, context, targets), grams)
    packed: Weights = {}
    for one in targets.sets:
        frozen = {**targets.block.load(), **context.network.load(packed)}
        if not one.routed:
            calibration.round_set(one, observer.watch, frozen)
            if calibration.has_scaled(one):
                observer.forget_input(one)
        elif stacks := {p: s for p, s in stacks_of(context, targets).items() if p in one.linears}:
            weights = {**frozen, **calibration.weights()}
            watch = functools.partial(observer.watch_experts, one, weights)
            done, best.coverage[one.linears[0]] = experts.round_routed(context, stacks, watch)
            packed |= done
    version = _completed(context, targets, calibration.finish(), packed, context.recipe)
    observed, final = calibration.weights(), version.draft.expand()
    unchanged = not targets.block.experts and all(
        mx.array_equal(final.pop(name), observed.pop(name)) for name in list(final)
    )
    known = observer.known if unchanged else None
    loss = version.score(context, objective, known)
    best = best.or_better("calibrated", version, loss, context.report, index)
    if best.kept == "calibrated":
        return best, known
    nearest = _completed(context, targets, Draft({}, _tunable(context, targets)), {}, Recipe())
    return replace(best, version=nearest), None


def tune_block(
    context: Context, objective: Objective, best: Outcome, source: experts.Stacks
) -> Outcome:
    """TesseraQ. Experts take turns in groups, and the other layers go with the first group."""
    settings, steps, index = (
        context.settings,
        context.recipe.tesseraq_steps,
        objective.entering.index,
    )
    soft = not (context.recipe.compensation and best.kept == "calibrated")
    count = max((stack.shape[0] for stack in source.values()), default=1)
    for group in descent.in_groups(count, context.layout.experts_tuned) if steps else ():
        stored, draft = best.version.stored, best.version.draft
        singles = experts.opened(context, stored, group, source if soft else None)
        tuned, resting = (draft, Draft({}, {})) if group.start == 0 else (Draft({}, {}), draft)
        start = Draft(tuned.rounded | singles, tuned.plain)
        if not start.rounded:
            break
        loss = objective.loss({**context.network.load(stored), **resting.expand()})
        batches = descent.batches(len(context.train), settings.batch_size, (settings.seed, index))
        tuning = tesseraq.tune(start, loss, batches, steps, soft, context.cluster)
        with context.timed("tesseraq"), context.network.differentiable():
            for step, checkpoint in enumerate(tuning):
                if checkpoint is not None:
                    packed, rest = experts.closed(
                        context, stored, checkpoint.through(context.dtype)
                    )
                    version = Version(rest if group.start == 0 else resting, packed)
                    found = version.score(context, objective)
                    best = best.or_better("tesseraq", version, found, context.report, index)
                context.report(Progress("TesseraQ", step + 1, steps))
    return best


def stacks_of(context: Context, targets: Targets) -> experts.Stacks:
    """The layers of experts that are to be quantized."""
    stacks = {name.removesuffix(".weight"): s for name, s in targets.block.experts.items()}
    return {path: stack for path, stack in stacks.items() if path in context.plan.precisions}


def _tunable(context: Context, targets: Targets) -> Weights:
    return context.split_precise(context.network.expand(targets.block.arrays))[0]


def _completed(
    context: Context, targets: Targets, draft: Draft, packed: Weights, recipe: Recipe
) -> Version:
    """Round without statistics whatever is still plain, and add what is never rounded."""
    stacks = stacks_of(context, targets)
    stored = context.split_precise(context.network.expand(targets.block.arrays))[1] | packed
    with context.timed("rounding"):
        left = {path: stack for path, stack in stacks.items() if f"{path}.weight" not in packed}
        stored |= experts.round_blind(context, left, recipe)
        for name, stack in targets.block.experts.items():
            if name not in stored:
                matrices = map(stack.matrix, range(stack.shape[0]))
                stored[name] = mx.stack([cast_floats(m, context.dtype) for m in matrices])
        precisions = context.precisions(targets.before.index)
        return Version(context.round_the_rest(draft, precisions, recipe), stored)
