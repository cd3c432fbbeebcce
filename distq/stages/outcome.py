"""A block's best version so far, judged on held-out windows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import mlx.core as mx

from distq.checkpoint.journal import Entry
from distq.events import Notice
from distq.methods import descent
from distq.methods.draft import Draft, Weights
from distq.models.call import Steer
from distq.stages.context import Context
from distq.stages.targets import Objective


@dataclass(frozen=True)
class Version:
    """stored: what is already as the checkpoint will have it, such as packed experts."""

    draft: Draft
    stored: Weights

    def score(
        self, context: Context, objective: Objective, known: Callable[[int], Steer] | None = None
    ) -> float:
        with context.timed("scoring"):
            loss = objective.loss(context.network.load(self.stored), known)
            weights = self.draft.expand()
            if known is None:
                mx.eval(weights)
            return descent.mean_loss(loss, weights, context.held_out, context.cluster)


@dataclass(frozen=True)
class Outcome:
    """losses: by stage. The version is that of the stage `kept`.

    coverage: by layer of experts, the tokens that each expert had.
    """

    version: Version
    losses: dict[str, float]
    kept: str
    coverage: dict[str, list[int]] = field(default_factory=dict)

    def or_better(
        self,
        stage: str,
        version: Version,
        loss: float,
        report: Callable[[Notice], None],
        index: int,
    ) -> "Outcome":
        if not math.isfinite(loss):
            report(Notice(f"Block {index}: the {stage} loss is not finite; dropped."))
            return self
        losses = self.losses | {stage: min(loss, self.losses.get(stage, math.inf))}
        if self.losses[self.kept] <= loss:
            return replace(self, losses=losses)
        return replace(self, version=version, losses=losses, kept=stage)

    def entry(self, context: Context) -> Entry:
        facts: dict[str, object] = {"losses": self.losses, "kept": self.kept}
        if self.coverage:
            facts["coverage"] = self.coverage
        return Entry(context.pack(self.version.draft) | self.version.stored, facts)
