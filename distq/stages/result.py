"""A block's best weights so far, judged on held-out windows."""

import math
from dataclasses import dataclass, field, replace

import mlx.core as mx

from distq.evaluate import routing
from distq.events import Notice
from distq.methods.weights import Unpacked, Weights
from distq.run.journal import Entry
from distq.run.timing import timed
from distq.stages.context import Context
from distq.stages.experts import Stacks
from distq.stages.sums_over_ranks import mean_loss
from distq.stages.targets import Objective
from distq.tracing.streams import Cached

NO_WEIGHTS = Unpacked({}, {})


@dataclass(frozen=True)
class BlockResult:
    """stacks: the source's experts. routes: those that it chose on held-out windows.

    losses: by stage. The weights, `unpacked` and `stored`, are those of the stage `kept`.
    stored: what is already as the checkpoint will have it, such as packed experts.
    cached: activations that these weights have already given.
    coverage: by layer of experts, the tokens that each had. finetuned: the steps spent on that.
    """

    context: Context
    objective: Objective
    stacks: Stacks
    routes: routing.Choices
    losses: dict[str, float] = field(default_factory=dict)
    kept: str = ""
    unpacked: Unpacked = NO_WEIGHTS
    stored: Weights = field(default_factory=dict)
    cached: Cached | None = None
    coverage: dict[str, list[int]] = field(default_factory=dict)
    finetuned: int = 0

    def or_better(
        self, stage: str, unpacked: Unpacked, stored: Weights, cached: Cached | None = None
    ) -> "BlockResult":
        """Score a stage's weights, and keep them if they are the best."""
        context, entering = self.context, self.objective.entering
        with timed("scoring"):
            weights = context.runnable(unpacked.expand())
            if cached is None:
                mx.eval(weights)
            of_batch = self.objective.loss(context.network.load(stored), cached)
            batches = entering.only(context.plan.held_out).batches
            loss = mean_loss(of_batch, weights, batches, context.cluster)
        if self.kept and not math.isfinite(loss):
            context.report(
                Notice(f"Block {entering.index}: the {stage} loss is not finite; dropped.")
            )
            return self
        scored = replace(
            self, losses=self.losses | {stage: min(loss, self.losses.get(stage, loss))}
        )
        if self.kept and self.losses[self.kept] <= loss:
            return scored
        return replace(scored, unpacked=unpacked, stored=stored, kept=stage, cached=cached)

    def entry(self) -> Entry:
        """For the journal."""
        context = self.context
        facts: dict[str, object] = {"losses": self.losses, "kept": self.kept}
        facts |= {"coverage": self.coverage} if self.coverage else {}
        if self.stacks:
            weights = {**context.network.load(self.stored), **self.unpacked.expand()}
            routes = routing.choices(self.objective.entering.only(context.plan.held_out), weights)
            facts["routing"] = routing.agreement(routes, self.routes, context.cluster)
        return Entry(context.pack(self.unpacked) | self.stored, facts)
