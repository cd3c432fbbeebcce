"""What every stage of one job works with."""

from dataclasses import dataclass, replace

import mlx.core as mx

from distq.calibration.corpus import Corpus
from distq.checkpoint.fingerprint import Fingerprint
from distq.checkpoint.packing import pack
from distq.checkpoint.workspace import Workspace
from distq.cluster import Cluster
from distq.events import Listener, Notice
from distq.methods.draft import Draft, Weights
from distq.methods.rounding import Rounder
from distq.models.network import Network, Part
from distq.models.shared import SharedModel
from distq.plan import Plan
from distq.settings import Precision, QuantizeSettings, Recipe
from distq.stages.ledger import Ledger


@dataclass(frozen=True, kw_only=True)
class Context:
    """train, held_out: window numbers."""

    settings: QuantizeSettings
    source: SharedModel
    plan: Plan
    recipe: Recipe
    corpus: Corpus
    job: Fingerprint
    workspace: Workspace
    ledger: Ledger
    train: range
    held_out: range
    cluster: Cluster
    report: Listener

    @property
    def network(self) -> Network:
        return self.source.network

    @property
    def calibrates_tied_table(self) -> bool:
        """At 8 bits there is too little to gain for a further pass through the source."""
        head = self.plan.head
        return (
            head in self.plan.precisions
            and self.network.layers[head].kind == "table"
            and self.recipe.needs_statistics
            and self.plan.precisions[head].bits < 8
        )

    @property
    def dtype(self) -> mx.Dtype:
        return getattr(mx, self.plan.dtype)  # type: ignore[no-any-return]

    def rounder(self, path: str) -> Rounder:
        def warn(text: str) -> None:
            self.report(Notice(f"{path}: {text}."))

        return Rounder(self.recipe, self.dtype, self.cluster, warn)

    def precisions(self, part: Part) -> dict[str, Precision]:
        layers = self.network.layers
        return {path: p for path, p in self.plan.precisions.items() if layers[path].part == part}

    def round_the_rest(self, draft: Draft, paths: dict[str, Precision], recipe: Recipe) -> Draft:
        """Round, without statistics, those of `paths` that the draft still holds plain."""
        rounded, plain = dict(draft.rounded), dict(draft.plain)
        for path, precision in paths.items():
            if path not in rounded:
                weight = plain.pop(f"{path}.weight")
                rounder = replace(self.rounder(path), recipe=recipe)
                rounded[path] = rounder.round_blind(weight.flatten(0, -2), precision)
        return Draft(rounded, plain).through(self.dtype)

    def pack(self, draft: Draft) -> Weights:
        return pack(draft, self.network.shapes, self.dtype)
