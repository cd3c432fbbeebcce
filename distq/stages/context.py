"""What every stage of one job works with."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx

from distq.backend.device import dtype_named
from distq.calibration.corpus import Corpus
from distq.checkpoint.fingerprint import Fingerprint
from distq.checkpoint.packing import pack
from distq.checkpoint.workspace import Workspace
from distq.cluster import Cluster
from distq.events import Listener, Notice
from distq.forecast.layout import Layout
from distq.methods.draft import Draft, Weights
from distq.methods.rounding import Rounder
from distq.models.network import Layer, Network, Part
from distq.models.shared import SharedModel
from distq.models.shelf import Store
from distq.models.streams import Stream
from distq.plan import Plan
from distq.settings import Precision, QuantizeSettings, Recipe
from distq.stages.ledger import Ledger
from distq.stages.stopwatch import Stopwatch


@dataclass(frozen=True, kw_only=True)
class Context:
    """train, held_out: window numbers. store: for streams. memos: for what can be recomputed."""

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
    layout: Layout
    store: Store
    memos: Store
    timed: Stopwatch

    def on(self, cluster: Cluster) -> "Context":
        """The same job, for some of its ranks."""
        return replace(
            self, cluster=cluster, source=self.source.on(cluster), ledger=self.ledger.on(cluster)
        )

    def alone(self) -> "Context":
        """For work that this rank does by itself, without the source's files or the journal."""
        return replace(self, cluster=Cluster())

    def begin(self, outer: Weights) -> Stream:
        return Stream.begin(self.network, outer, self.corpus.windows, self.cluster, self.store)

    @property
    def network(self) -> Network:
        return self.source.network

    @property
    def calibrated_head(self) -> Layer | None:
        """The head, if it gets statistics."""
        wanted = self.recipe.needs_statistics and self.plan.calibrates_head(self.network)
        return self.network.layers[str(self.plan.head)] if wanted else None

    @property
    def dtype(self) -> mx.Dtype:
        return dtype_named(self.plan.dtype)

    def rounder(self, path: str) -> Rounder:
        def warn(text: str) -> None:
            self.report(Notice(f"{path}: {text}."))

        return Rounder(self.recipe, self.dtype, self.cluster, warn)

    @contextlib.contextmanager
    def falling_back(self, path: str) -> Iterator[None]:
        """A layer left plain is later rounded without statistics. All ranks fail here alike."""
        try:
            yield
        except FloatingPointError as error:
            self.report(Notice(f"{path}: {error}, so it is rounded without them."))

    def precisions(self, part: Part) -> dict[str, Precision]:
        layers = self.network.layers
        return {path: p for path, p in self.plan.precisions.items() if layers[path].part == part}

    def round_the_rest(self, draft: Draft, paths: dict[str, Precision], recipe: Recipe) -> Draft:
        """Round, without statistics, those of `paths` that the draft still holds plain."""
        rounded, plain = dict(draft.rounded), dict(draft.plain)
        for path, precision in paths.items():
            if f"{path}.weight" in plain:
                weight = plain.pop(f"{path}.weight")
                rounder = replace(self.rounder(path), recipe=recipe)
                rounded[path] = rounder.round_blind(weight.flatten(0, -2), precision)
        return Draft(rounded, plain).through(self.dtype)

    def split_precise(self, weights: Weights) -> tuple[Weights, Weights]:
        """The weights that take the checkpoint's dtype, and those that stay as they are."""
        precise = {name: weights[name] for name in weights if name in self.plan.precise}
        return {name: w for name, w in weights.items() if name not in precise}, precise

    def pack(self, draft: Draft) -> Weights:
        return pack(draft, self.network.shapes, self.dtype)
