"""A block's best weights so far, judged on held-out windows."""

import math
from dataclasses import dataclass, field, replace

import mlx.core as mx

from distq.cluster import Cluster
from distq.evaluate import routing
from distq.events import Listener, Notice
from distq.methods import descent
from distq.methods.weights import Unpacked, Weights
from distq.plan.planning import PartPlan
from distq.run.entries import Entry
from distq.run.timing import timed
from distq.stages.experts import Stacks
from distq.stages.rounding import pack
from distq.stages.targets import Objective
from distq.tracing.streams import Cached


@dataclass(frozen=True)
class BlockResult:
    """stored: what is already as the checkpoint will have it, such as packed experts.

    losses: by stage. The weights are those of the stage `kept`.
    stacks: the source's experts. coverage: by layer of them, the tokens that each expert had.
    chosen: the experts that the source chose on held-out windows.
    mended: the gradient steps that were taken before the rounding.
    """

    unpacked: Unpacked
    stored: Weights
    objective: Objective
    stacks: Stacks
    chosen: routing.Choices
    losses: dict[str, float] = field(default_factory=dict)
    kept: str = ""
    coverage: dict[str, list[int]] = field(default_factory=dict)
    cached: Cached | None = None
    mended: int = 0

    def or_better(
        self,
        stage: str,
        unpacked: Unpacked,
        stored: Weights,
        plan: PartPlan,
        cluster: Cluster,
        report: Listener,
        cached: Cached | None = None,
    ) -> "BlockResult":
        """Score a stage's weights, and keep them if they are the best."""
        entering = self.objective.entering
        with timed("scoring"):
            weights = unpacked.expand()
            if cached is None:
                mx.eval(weights)
            of_bundle = self.objective.loss(entering.network.load(stored), cached)
            bundles = entering.only(plan.held_out).bundles
            loss = descent.mean_loss(of_bundle, weights, bundles, cluster)
        if self.kept and not math.isfinite(loss):
            report(Notice(f"Block {entering.index}: the {stage} loss is not finite; dropped."))
            return self
        scored = replace(
            self, losses=self.losses | {stage: min(loss, self.losses.get(stage, loss))}
        )
        if self.kept and self.losses[self.kept] <= loss:
            return scored
        return replace(scored, unpacked=unpacked, stored=stored, kept=stage, cached=cached)

    def entry(self, plan: PartPlan, cluster: Cluster) -> Entry:
        facts: dict[str, object] = {"losses": self.losses, "kept": self.kept}
        if self.coverage:
            facts["coverage"] = self.coverage
        if self.stacks:
            entering = self.objective.entering.only(plan.held_out)
            weights = {**entering.network.load(self.stored), **self.unpacked.expand()}
            ours = routing.choices(entering, weights)
            facts["routing"] = routing.agreement(ours, self.chosen, cluster)
        return Entry(pack(self.unpacked, plan) | self.stored, facts)
