"""Take windows through a checkpoint and its source together, one block at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distq.cluster import Cluster
from distq.evaluate import routing
from distq.evaluate.gguf import Gguf
from distq.evaluate.parts import Gauge, PartError
from distq.evaluate.scores import Scores, score
from distq.evaluate.storage import Storage
from distq.events import Listener, Notice, Progress
from distq.methods.rotation import Rotation
from distq.tracing.model import TracedModel
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.streams import Stream


@dataclass(frozen=True)
class Measured:
    scores: Scores
    parts: list[PartError]
    storage: Storage


@dataclass
class Walk:
    """The source runs in full beside the first checkpoint, and for the others only on the
    gauge's windows. So two streams are held, however many checkpoints there are.
    """

    source: TracedModel | None
    windows: np.ndarray
    cluster: Cluster
    report: Listener
    budget: Budget
    _teacher: Stream | None = None

    def through(
        self, checkpoints: Sequence[TracedModel], bases: list[Rotation | None]
    ) -> Iterator[Measured]:
        """bases: the one that each checkpoint is stored in."""
        for number, (checkpoint, basis) in enumerate(zip(checkpoints, bases, strict=True), 1):
            which = f"checkpoint {number}" if len(checkpoints) > 1 else "the checkpoint"
            yield self._measure(checkpoint, basis, f"Running {which}")

    def scores_alone(self, checkpoint: TracedModel) -> Scores:
        """Score a checkpoint without measuring each part's error."""
        assert self.source is not None
        self._teacher = self._teacher or self._alone(self.source, None, "Running the source")
        ours = self._alone(checkpoint, Storage(checkpoint, self.cluster), "Running the checkpoint")
        return score(self._teacher, ours, self.windows, self.cluster, self.report)

    def scores_of_gguf(self, name: str) -> Scores:
        """Rank 0 runs the file, so the source's states come to it."""
        assert self.source is not None
        cluster, states = self.cluster, SpillMap(self.budget)
        self._teacher = self._teacher or self._alone(self.source, None, "Running the source")
        for window in range(len(self.windows)):
            state = cluster.carry(self._teacher.states.get(window), cluster.owner(window), 0)
            if cluster.rank == 0:
                states.put(window, state)
        network, outer = self._teacher.network, self._teacher.outer

        def on_rank_0() -> Scores:
            teacher = Stream.begin(network, outer, self.windows[:, :-1], Cluster(), self.budget)
            teacher = replace(teacher, states=states, index=network.depth)
            model = Gguf.load(name, self.windows, teacher.logits((0,), slice(0, 1)).shape[1])
            return score(teacher, model, self.windows, Cluster(), self.report)

        return cluster.lead(on_rank_0)

    def _measure(self, checkpoint: TracedModel, basis: Rotation | None, task: str) -> Measured:
        storage = Storage(checkpoint, self.cluster)
        parts: list[PartError] = []
        if self.source is not None and self.source.network.shapes == checkpoint.network.shapes:
            stream, parts = self._beside(self.source.turned(basis), checkpoint, storage, task)
        else:
            stream = self._alone(checkpoint, storage, task)
            if self.source is not None:
                name = checkpoint.folder.name
                self.report(Notice(f"{name} is not built like the source: blocks do not compare."))
        if self.source is not None and self._teacher is None:
            self._teacher = self._alone(self.source, None, "Running the source")
        scores = score(self._teacher, stream, self.windows, self.cluster, self.report)
        return Measured(scores, parts, storage)

    def _alone(self, model: TracedModel, storage: Storage | None, task: str) -> Stream:
        """storage: a checkpoint's. The source has none, and always runs in float32."""
        network, counted = model.network, storage.count if storage else dict
        outer = counted(model.read(None))
        stream = Stream.begin(network, outer, self.windows[:, :-1], self.cluster, self.budget)
        stream = stream.running_in(model.fetch()) if storage else stream
        for index in range(network.depth):
            self.report(Progress(task, index, network.depth))
            stream = stream.advanced(network.load(counted(model.read(index))))
        self.report(Progress(task, network.depth, network.depth))
        return stream

    def _beside(
        self, source: TracedModel, checkpoint: TracedModel, storage: Storage, task: str
    ) -> tuple[Stream, list[PartError]]:
        network, inputs = checkpoint.network, self.windows[:, :-1]
        gauge = Gauge.for_text(len(inputs), self.cluster)
        few = inputs[: len(gauge.windows)]
        outer = storage.count(checkpoint.read(None))
        stream = Stream.begin(network, outer, inputs, self.cluster, self.budget)
        stream = stream.running_in(checkpoint.fetch())
        original = Stream.begin(
            source.network,
            source.read(None),
            few if self._teacher or source.rotation else inputs,
            self.cluster,
            self.budget,
        )
        parts = []
        for index in range(network.depth):
            self.report(Progress(task, index, network.depth))
            before = original.only(gauge.windows)
            weights = source.read_block(index, self.budget).load()
            original, chosen = original.advanced(weights), routing.choices(before, weights)
            if index == 0:  # embeddings show in what the source's first block makes of them
                error = gauge.of_states(before.with_outer(outer).advanced(weights), original)
                parts.append(PartError("embeddings", error, error))
            del weights  # before the checkpoint's are read
            weights = network.load(storage.count(checkpoint.read(index)))
            own = gauge.of_states(before.advanced(weights), original, before if index else None)
            ours = routing.choices(stream.only(gauge.windows), weights)
            stream, alike = stream.advanced(weights), routing.agreement(ours, chosen, self.cluster)
            parts.append(PartError(f"block {index}", own, gauge.of_states(stream, original), alike))
            del weights
        own = gauge.of_logits(original.only(gauge.windows).with_outer(outer), original)
        parts.append(PartError("head", own, gauge.of_logits(stream, original)))
        self.report(Progress(task, network.depth, network.depth))
        if source.rotation is None:  # a checkpoint is scored against the source as it is
            self._teacher = self._teacher or original
        return stream, parts
