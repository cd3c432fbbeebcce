"""A block's gradient steps: before its last layers are rounded, and after."""

from dataclasses import replace

import mlx.core as mx

from distq.cluster import Cluster
from distq.events import Listener, Notice, Progress
from distq.methods import descent, mending, tesseraq
from distq.methods.affine import LEAVES, leaves_of, unpack_layer
from distq.methods.grid import Rounded
from distq.methods.weights import Unpacked, Weights
from distq.plan.planning import PartPlan
from distq.run.timing import timed
from distq.stages.experts import Stacks
from distq.stages.linears import Calibration
from distq.stages.observer import BlockObserver
from distq.stages.result import BlockResult
from distq.stages.rounding import pack
from distq.stages.targets import Objective
from distq.tracing.anatomy import InputSet
from distq.tracing.experts import Loaded, run_path
from distq.tracing.network import Network

_MENDING_DRAW = 1


def mending_steps(sets: list[InputSet], plan: PartPlan) -> int:
    if any(path not in plan.layers for one in sets[-2:] for path in one.linears):
        return 0
    inputs = [plan.shapes[f"{one.linears[0]}.weight"][-1] for one in sets]
    tokens = plan.batch * plan.length, len(plan.train) * plan.length
    return mending.steps_of(plan.recipe, inputs, any(one.routed for one in sets), *tokens)


def mend(
    calibration: Calibration,
    sets: list[InputSet],
    observer: BlockObserver,
    frozen: Loaded,
    objective: Objective,
    steps: int,
    plan: PartPlan,
    cluster: Cluster,
    report: Listener,
) -> None:
    """Correct the sets, and then tune them, if that helps on held-out windows. They stay float."""
    for one in sets:
        calibration.aim_set(one, observer, frozen, keeps=one is sets[0])
    entering, start = objective.entering, calibration.aims
    rest = {name: w for name, w in calibration.weights().items() if name not in start}
    mx.eval(rest)
    loss, tuned = objective.loss({**frozen, **rest}), start
    batches = descent.batches(
        len(plan.train), plan.batch, (plan.seed, entering.index, _MENDING_DRAW)
    )
    with timed("mending"), entering.network.differentiable():
        for step, tuned in enumerate(mending.mend(start, loss, batches, steps, cluster)):  # noqa: B007
            report(Progress("TesseraQ, before rounding", step + 1, steps))
    with timed("scoring"):
        cached = objective.loss({**frozen, **rest}, observer.cached)
        bundles = entering.only(plan.held_out).bundles
        before, after = (descent.mean_loss(cached, one, bundles, cluster) for one in (start, tuned))
    if after < before:  # never true of NaN
        calibration.aims = tuned
    else:
        report(Notice(f"Block {entering.index}: tuning before the rounding did not help; dropped."))


def tune(best: BlockResult, plan: PartPlan, cluster: Cluster, report: Listener) -> BlockResult:
    """Experts take turns in groups, and the other layers go with the first group."""
    steps, entering, nothing = plan.recipe.tesseraq_steps, best.objective.entering, Unpacked({}, {})
    soft = not (plan.recipe.compensation and best.kept == "calibrated")
    steps -= best.mended
    method = tesseraq.tune if soft else tesseraq.tune_grids
    count = max((stack.shape[0] for stack in best.stacks.values()), default=1)
    for group in descent.in_groups(count, plan.experts_tuned) if steps else ():
        stored, network = best.stored, entering.network
        runs = _opened(network, stored, group, best.stacks if soft else None)
        tuned, resting = (nothing, best.unpacked) if group.start else (best.unpacked, nothing)
        start = Unpacked(tuned.rounded | runs, tuned.plain)
        if not start.rounded:
            break
        loss = best.objective.loss({**network.load(stored), **resting.expand()})
        batches = descent.batches(len(plan.train), plan.batch, (plan.seed, entering.index))
        with timed("tesseraq"), network.differentiable():
            for step, found in enumerate(method(start, loss, batches, steps, cluster)):
                if found is not None:
                    packed, rest = _closed(stored, found.through(plan.dtype), plan)
                    rest = resting if group.start else rest
                    best = best.or_better("tesseraq", rest, packed, plan, cluster, report)
                report(Progress("TesseraQ", step + 1, steps))
    return best


def _opened(
    network: Network, packed: Weights, experts: range, source: Stacks | None
) -> dict[str, Rounded]:
    """Some runs of each layer, to be tuned. With a source, their rounding can be tuned too."""
    rounded = {}
    for path, precision in network.precisions_in(packed).items():
        runs = descent.in_groups(network.layers[path].shape[0], network.experts_in_a_run)
        for run in (run for run in runs if run.start in experts and precision.mode == "affine"):
            leaves = {
                k: array[run.start : run.stop] for k, array in leaves_of(packed, path).items()
            }
            one = unpack_layer(leaves, precision)
            if source is not None:
                offsets = one.grid.positions(source[path].expand(run)) - one.codes
                one = replace(one, offsets=mx.clip(offsets, -0.5, 0.5))
            rounded[run_path(path, run)] = one
    return rounded


def _closed(packed: Weights, tuned: Unpacked, plan: PartPlan) -> tuple[Weights, Unpacked]:
    """The packed layers with tuned runs of experts put back, and the rest of what was tuned."""
    packed = {name: mx.array(array) for name, array in packed.items()}
    rest = {p: r for p, r in tuned.rounded.items() if p in plan.layers}
    for name in tuned.rounded.keys() - rest.keys():
        path, _, start = name.rpartition(".")
        run = pack(Unpacked({name: tuned.rounded[name]}, {}), plan)
        for key in LEAVES:
            array = run[f"{name}.{key}"]
            packed[f"{path}.{key}"][int(start) : int(start) + len(array)] = array
        mx.eval(packed)
    return packed, Unpacked(rest, tuned.plain)
