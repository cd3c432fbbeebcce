"""Tune a rounded block against its output, with TesseraQ."""

from distq.cluster import Cluster
from distq.events import Listener, Progress
from distq.methods import descent, tesseraq
from distq.methods.weights import Unpacked
from distq.plan.planning import PartPlan
from distq.run.timing import timed
from distq.stages import experts
from distq.stages.result import BlockResult


def tune(best: BlockResult, plan: PartPlan, cluster: Cluster, report: Listener) -> BlockResult:
    """Experts take turns in groups, and the other layers go with the first group."""
    steps, entering, nothing = plan.recipe.tesseraq_steps, best.objective.entering, Unpacked({}, {})
    soft = not (plan.recipe.compensation and best.kept == "calibrated")
    count = max((stack.shape[0] for stack in best.stacks.values()), default=1)
    for group in descent.in_groups(count, plan.experts_tuned) if steps else ():
        stored, network = best.stored, entering.network
        runs = experts.opened(network, stored, group, best.stacks if soft else None)
        tuned, resting = (nothing, best.unpacked) if group.start else (best.unpacked, nothing)
        start = Unpacked(tuned.rounded | runs, tuned.plain)
        if not start.rounded:
            break
        loss = best.objective.loss({**network.load(stored), **resting.expand()})
        batches = descent.batches(len(plan.train), plan.batch, (plan.seed, entering.index))
        with timed("tesseraq"), network.differentiable():
            for step, found in enumerate(tesseraq.tune(start, loss, batches, steps, soft, cluster)):
                if found is not None:
                    packed, rest = experts.closed(stored, found.through(plan.dtype), plan)
                    rest = resting if group.start else rest
                    best = best.or_better("tesseraq", rest, packed, plan, cluster, report)
                report(Progress("TesseraQ", step + 1, steps))
    return best
