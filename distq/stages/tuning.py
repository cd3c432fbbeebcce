"""A block's gradient steps: fine-tuning before its last layers are rounded, and TesseraQ after."""

from dataclasses import replace

import mlx.core as mx

from distq.events import Notice, Progress
from distq.methods import block_finetuning, descent, tesseraq
from distq.methods.affine import LEAVES, leaves_of, unpack_layer
from distq.methods.grid import Rounded
from distq.methods.weights import Unpacked, Weights, in_groups
from distq.run.timing import timed
from distq.stages.context import Context
from distq.stages.experts import Stacks
from distq.stages.linears import Calibration
from distq.stages.result import NO_WEIGHTS, BlockResult
from distq.stages.sums_over_ranks import Loss, mean_gradients, mean_loss
from distq.stages.targets import Objective
from distq.tracing.experts import Loaded, run_path
from distq.tracing.network import Network
from distq.tracing.streams import Stream
from distq.tracing.wiring import InputSet

_FINETUNING_DRAW = 1  # so that its minibatches are not TesseraQ's


def finetuning_steps(sets: list[InputSet], context: Context) -> int:
    plan, last = context.plan, {path for one in sets[-2:] for path in one.linears}
    if any(one.routed for one in sets) or not last <= context.layers.keys() - context.kept:
        return 0
    inputs = [context.network.layers[one.linears[0]].shape[-1] for one in sets]
    tokens = plan.batch_size * plan.work.length, len(plan.train) * plan.work.length
    return block_finetuning.steps_of(context.recipe, inputs, *tokens)


def finetune(
    calibration: Calibration, sets: list[InputSet], frozen: Loaded, objective: Objective, steps: int
) -> Calibration:
    """Correct the sets, and tune them as far as helps on held-out windows. They stay float."""
    for one in sets:
        calibration = calibration.with_corrected(one, frozen, is_final=one is sets[0])
    context, entering, start = calibration.context, objective.entering, calibration.aims
    rest = {name: w for name, w in calibration.weights().items() if name not in start}
    mx.eval(rest)
    gradients = _gradients(objective.loss({**frozen, **rest}), context, entering, _FINETUNING_DRAW)
    with timed("fine-tuning"), context.network.differentiable():
        for step, tuned in enumerate(block_finetuning.tune(start, gradients, steps)):  # noqa: B007
            context.report(Progress("Fine-tuning", step + 1, steps))
    with timed("scoring"):
        loss = objective.loss({**frozen, **rest}, calibration.observer.cached)
        batches = entering.only(context.plan.held_out).batches
        losses = [
            mean_loss(loss, block_finetuning.part_way(start, tuned, s), batches, context.cluster)
            for s in block_finetuning.TRIED_SHARES
        ]
    if share := block_finetuning.best_share(*losses):
        return replace(calibration, aims=block_finetuning.part_way(start, tuned, share))
    context.report(Notice(f"Block {entering.index}: fine-tuning did not help; dropped."))
    return calibration


def with_tesseraq(best: BlockResult) -> BlockResult:
    """Experts take turns in groups that fit in memory, and the other layers go with the first."""
    context, network = best.context, best.context.network
    steps = context.recipe.tesseraq_steps - best.finetuned
    tunes_codes = not (context.recipe.compensation and best.kept == "calibrated")
    count = max((stack.shape[0] for stack in best.stacks.values()), default=1)
    for group in in_groups(count, context.plan.sharing.experts_tuned) if steps else ():
        stored = best.stored
        runs = _unpacked_runs(
            network, context.split_fixed(stored)[0], group, best.stacks if tunes_codes else None
        )
        dense, resting = (NO_WEIGHTS, best.unpacked) if group.start else (best.unpacked, NO_WEIGHTS)
        if not (start := Unpacked(dense.rounded | runs, dense.plain)).rounded:
            break
        loss = best.objective.loss({**network.load(stored), **resting.expand()})
        gradients = _gradients(loss, context, best.objective.entering)
        course = (
            tesseraq.tune(start, gradients, steps, context.cluster.spread)
            if tunes_codes
            else tesseraq.tune_grids(start, gradients, steps)
        )
        with timed("tesseraq"), network.differentiable():
            for step, tuned in enumerate(course):
                if tuned is not None:
                    packed, rest = _repacked(stored, tuned.through(context.dtype), context)
                    best = best.or_better("tesseraq", resting if group.start else rest, packed)
                context.report(Progress("TesseraQ", step + 1, steps))
    return best


def _gradients(loss: Loss, context: Context, stream: Stream, *draw: int) -> descent.Gradients:
    plan, together = context.plan, context.plan.sharing.gradient_windows
    runs = descent.minibatches(len(plan.train), plan.batch_size, (plan.seed, stream.index, *draw))
    minibatches = (stream.only(run).in_batches(together).batches for run in runs)
    return mean_gradients(loss, minibatches, context.cluster)


def _unpacked_runs(
    network: Network, packed: Weights, experts: range, source: Stacks | None
) -> dict[str, Rounded]:
    """Some runs of each layer of experts. With the source's, their codes can be tuned too."""
    rounded = {}
    for path, precision in network.precisions_in(packed).items():
        runs = in_groups(network.layers[path].shape[0], network.experts_in_a_run)
        for run in (run for run in runs if run.start in experts and precision.mode == "affine"):
            leaves = {k: a[run.start : run.stop] for k, a in leaves_of(packed, path).items()}
            one = unpack_layer(leaves, precision)
            if source is not None:
                offsets = one.grid.positions(source[path].expand(run)) - one.codes
                one = replace(one, offsets=mx.clip(offsets, -0.5, 0.5))
            rounded[run_path(path, run)] = one
    return rounded


def _repacked(packed: Weights, tuned: Unpacked, context: Context) -> tuple[Weights, Unpacked]:
    """The packed layers with tuned runs of experts put back, and the rest of what was tuned."""
    packed = {name: mx.array(array) for name, array in packed.items()}
    rest = {path: one for path, one in tuned.rounded.items() if path in context.layers}
    for name in tuned.rounded.keys() - rest.keys():
        path, _, start = name.rpartition(".")
        run = context.pack(Unpacked({name: tuned.rounded[name]}, {}))
        for key in LEAVES:
            array = run[f"{name}.{key}"]
            packed[f"{path}.{key}"][int(start) : int(start) + len(array)] = array
        mx.eval(packed)
    return packed, Unpacked(rest, tuned.plain)
