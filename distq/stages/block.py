"""Round one block without gradients, and keep that if it beats plain rounding on held-out text."""

import functools
import math
from dataclasses import replace

import mlx.core as mx

from distq.cluster import Cluster
from distq.errors import DistqError
from distq.evaluate import routing
from distq.events import Listener
from distq.methods.weights import Unpacked, Weights, cast_floats
from distq.plan.planning import PartPlan
from distq.run.timing import timed
from distq.settings import Recipe
from distq.stages import experts, tuning
from distq.stages.linears import Calibration
from distq.stages.observer import BlockObserver
from distq.stages.result import BlockResult
from distq.stages.rounding import pack, round_the_rest
from distq.stages.survey import BLOCK_OUTPUT
from distq.stages.targets import Objective, Targets
from distq.tracing.model import StoredBlock
from distq.tracing.streams import Stream


def calibrate(
    wanted: Targets,
    entering: Stream,
    grams: Weights,
    plan: PartPlan,
    cluster: Cluster,
    report: Listener,
) -> BlockResult:
    """entering: the quantized stream. grams: the survey's, by path."""
    block, stacks, nothing = wanted.block, _stacks(wanted.block, plan), Unpacked({}, {})
    objective = Objective(entering, wanted.after, grams.get(BLOCK_OUTPUT))
    chosen = routing.choices(wanted.before.only(plan.held_out), block.load())
    best = BlockResult(nothing, {}, objective, stacks, chosen)
    best = best.or_better("nearest", *_nearest(block, plan, cluster), plan, cluster, report)
    if not math.isfinite(best.losses["nearest"]):
        pack(best.unpacked, plan)  # names the layer, if one does not fit the dtype
        raise DistqError(
            f"Block {entering.index} gives values that are not finite on held-out text. "
            "Check the source's weights, or give it more bits."
        )
    if not plan.recipe.needs_statistics:
        return best
    # It seldom wins, so it is made again in that case rather than held.
    best = replace(best, unpacked=nothing, stored={})

    observer = BlockObserver(wanted, entering, plan.recipe)
    calibration = Calibration(
        functools.partial(_tunable, block, plan), grams, plan, cluster, report
    )
    packed: Weights = {}
    for one in wanted.sets:
        frozen = {**block.load(), **block.network.load(packed)}
        if one is wanted.sets[-2:][0] and (steps := tuning.mending_steps(wanted.sets, plan)):
            tuning.mend(
                calibration,
                wanted.sets[-2:],
                observer,
                frozen,
                objective,
                steps,
                plan,
                cluster,
                report,
            )
            best = replace(best, mended=steps)
        if not one.routed:
            calibration.round_set(one, observer, frozen)
        elif routed := {
            path: stack
            for path, stack in stacks.items()
            if path in one.linears and path not in plan.kept
        }:
            weights = {**frozen, **calibration.weights()}
            done, tokens = experts.round_routed(
                routed, one, observer, weights, grams.get(BLOCK_OUTPUT), plan, cluster, report
            )
            packed, best.coverage[one.linears[0]] = packed | done, tokens
    unpacked, stored = _completed(block, calibration.finish(), packed, plan, cluster)
    observed, final = calibration.weights(), unpacked.expand()
    unchanged = not block.experts and all(
        mx.array_equal(final.pop(name), observed.pop(name)) for name in list(final)
    )
    cached = observer.cached if unchanged else None
    best = best.or_better("calibrated", unpacked, stored, plan, cluster, report, cached)
    if best.kept == "nearest":
        unpacked, stored = _nearest(block, plan, cluster)
        return replace(best, unpacked=unpacked, stored=stored)
    return best


def _stacks(block: StoredBlock, plan: PartPlan) -> experts.Stacks:
    """The layers of experts that are to be quantized."""
    stacks = {name.removesuffix(".weight"): stack for name, stack in block.experts.items()}
    return {path: stack for path, stack in stacks.items() if path in plan.layers}


def _tunable(block: StoredBlock, plan: PartPlan) -> Weights:
    return plan.split_precise(block.network.expand(block.arrays))[0]


def _nearest(block: StoredBlock, plan: PartPlan, cluster: Cluster) -> tuple[Unpacked, Weights]:
    plain = Unpacked({}, _tunable(block, plan))
    return _completed(block, plain, {}, replace(plan, recipe=Recipe()), cluster)


@timed("rounding")
def _completed(
    block: StoredBlock, unpacked: Unpacked, packed: Weights, plan: PartPlan, cluster: Cluster
) -> tuple[Unpacked, Weights]:
    """Round without statistics whatever is still plain, and add what is never rounded."""
    stored = plan.split_precise(block.network.expand(block.arrays))[1] | packed
    left = {p: stack for p, stack in _stacks(block, plan).items() if f"{p}.weight" not in packed}
    stored |= experts.round_blind(left, plan, cluster)
    for name, stack in block.experts.items():
        if name not in stored:
            runs = map(stack.expand, stack.runs)
            stored[name] = mx.concatenate([cast_floats(run, plan.dtype) for run in runs])
    return round_the_rest(unpacked, plan, cluster), stored
