"""`--rotation`: read the source in a rotated basis, which leaves its outputs as they are."""

import numpy as np

from distq.cluster import Cluster
from distq.events import Info, Listener
from distq.methods.rotation import Rotation
from distq.parallel.weights import SharedModel
from distq.run import resume
from distq.run.journal import Entry
from distq.run.output import Output
from distq.run.timing import timed
from distq.tracing.residual import DoesNotFold, find_rotation
from distq.tracing.spill import Budget


@timed("basis")
def applied(
    source: SharedModel, window: np.ndarray, outputs: list[Output], budget: Budget, report: Listener
) -> SharedModel:
    """The source as the outputs' recipe reads it. window: the tokens to probe it with."""
    plan, cluster = outputs[0].plan, source.cluster
    if not (plan.recipe.rotation and plan.work.may_rotate):
        return source

    def found() -> Entry:
        try:
            if source.files.tower or source.files.draft_names():
                raise DoesNotFold("a vision tower or a draft head relies on it")
            if any(output.plan.precisions.kept for output in outputs):
                raise DoesNotFold("the source's few-bit values are kept as they are")
            rotation = find_rotation(source.on(Cluster()), window, plan.seed, budget, report)
        except DoesNotFold as reason:
            return Entry(facts={"why not": str(reason)})
        return Entry(facts=rotation.as_json())

    journaled = [resume.recall(output.journal, "basis", cluster) for output in outputs]
    entry = next(filter(None, journaled), None) or cluster.lead(found)
    for output in outputs:
        resume.record(output.journal, "basis", entry, cluster)
    if "why not" in entry.facts:
        report(Info(f"Basis: the residual stream is not rotated, as {entry.facts['why not']}."))
        return source
    report(Info("Basis: rotated. The source's adapters fit only without --rotation."))
    return source.turned(Rotation.from_json(entry.facts))
