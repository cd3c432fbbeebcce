"""Choose the basis that the source is read in. It changes weights, not what they compute."""

import numpy as np

from distq.cluster import Cluster
from distq.events import Info, Listener
from distq.methods.rotation import Rotation
from distq.run.entries import Entry
from distq.run.size import Size
from distq.run.timing import timed
from distq.tracing.model import TracedModel
from distq.tracing.residual import DoesNotFold, find_rotation
from distq.tracing.spill import Budget


@timed("basis")
def chosen(
    source: TracedModel,
    window: np.ndarray,
    sizes: list[Size],
    budget: Budget,
    cluster: Cluster,
    report: Listener,
) -> TracedModel:
    plan = sizes[0].plan
    if not (plan.recipe.rotation and plan.work.is_coarse):
        return source

    def found() -> Entry:
        try:
            if source.files.tower or source.files.draft_names():
                raise DoesNotFold("a vision tower or a draft head relies on it")
            if any(size.plan.precisions.kept for size in sizes):
                raise DoesNotFold("experts are kept as they are")
            rotation = find_rotation(source.on(Cluster()), window, plan.seed, budget, report)
        except DoesNotFold as reason:
            return Entry(facts={"why not": str(reason)})
        return Entry(facts=rotation.as_json())

    known = [size.journal.resume("basis") for size in sizes]
    entry = next(filter(None, known), None) or cluster.lead(found)
    for size in (size for size, own in zip(sizes, known, strict=True) if own is None):
        size.journal.record("basis", entry)
    if "why not" in entry.facts:
        report(Info(f"Basis: the residual stream is not rotated, as {entry.facts['why not']}."))
        return source
    report(Info("Basis: the residual stream is rotated. The source's adapters will not fit."))
    return source.turned(Rotation.from_json(entry.facts))
