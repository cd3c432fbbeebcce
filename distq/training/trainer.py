"""Rounds of training, and scores on held-out text, on ranks that form a pipeline.

All ranks first take a share of a round's windows through the source, a block at a time, so the
source is never in memory. Each step then passes along the ranks and back. A rank starts on later
steps before an earlier one has come back, as in PipeDream, so none is idle.
"""

from collections import deque
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.evaluate.scores import Scores, score
from distq.methods import distillation
from distq.methods.distillation import Predictions
from distq.methods.weights import in_groups
from distq.parallel.pipeline import Pipeline
from distq.plan.training import TrainingPlan
from distq.run.timing import timed
from distq.sources.weights import Dtypes
from distq.tracing.model import TracedModel
from distq.tracing.spill import SpillMap
from distq.tracing.streams import Stream
from distq.tracing.tables import thinned
from distq.training.student import Student


@dataclass(frozen=True)
class Trainer:
    """dtypes: those that the checkpoint is stored in."""

    source: TracedModel
    source_dtypes: Dtypes
    student: Student
    dtypes: Dtypes
    line: Pipeline
    plan: TrainingPlan

    @timed("distillation")
    def train(self, windows: np.ndarray, first_step: int, pace: float) -> None:
        """A step for each `batch` of the windows."""
        line, student, rank = self.line, self.student, self.line.cluster.rank
        wanted = line.to_the_last(self._predictions(windows))
        whole = self._start(windows, range(0))
        starts = [
            replace(whole.only(own), batches=[tuple(own)]).in_batches(self.plan.together)
            for own in in_groups(len(windows), self.plan.batch)
        ]
        entering = enumerate(line.entering(starts))
        returning = line.expect("gradients", len(starts) * bool(line.ranks_after), rank + 1)
        under_way = deque[list[Stream]]()
        for number in range(len(starts)):
            while len(under_way) <= min(2 * line.ranks_after, len(starts) - number - 1):
                started, stream = next(entering)
                under_way.append(student.forward(stream))
                line.pass_on(started, under_way[-1][-1])
            (*streams, end), step = under_way.popleft(), first_step + number
            if line.ranks_after:
                pulls = next(returning)
            else:
                pulls = student.learn_at_head(end, wanted, step, pace)
            while streams:
                pulls = student.learn(streams.pop(), pulls, step, pace)
            if rank:
                line.send("gradients", number, pulls, rank - 1)

    @timed("scoring")
    def reference(self, windows: np.ndarray) -> SpillMap:
        """On the last rank, the source's states at its head."""
        stream = self._through_source(windows, range(len(windows)))
        kept = SpillMap(self.student.budget)
        for window, state in self.line.to_the_last(dict(stream.states)).items():
            kept.put(window, state)
        return kept

    @timed("scoring")
    def scores(self, windows: np.ndarray, reference: SpillMap) -> Scores:
        """Of the checkpoint as it would be stored now, against all of the source's logits."""
        line, everything, found = self.line, range(len(windows)), None
        start = self._start(windows, everything).running_in(self.dtypes)
        stream = self.student.as_stored(next(line.entering([start])))
        line.pass_on(0, stream)
        if not line.ranks_after:
            source = replace(stream, network=self.source.network, states=reference)
            source = replace(source, exact=everything).with_outer(self.source.read(None))
            found = score(source, stream, windows, Cluster())
        scores = line.cluster.all_gather(found)[line.last]
        assert scores is not None
        return scores

    @timed("source")
    def _predictions(self, windows: np.ndarray) -> dict[int, Predictions]:
        """For this rank's share of the windows."""
        stream = self._through_source(windows, range(0)).with_outer(self.source.read(None))
        found: dict[int, Predictions] = {}
        for batch in stream.batches:
            runs = []
            for run in stream.position_runs(batch):
                some = distillation.predictions(stream.logits(batch, run))
                runs.append([mx.unflatten(array, 0, (len(batch), -1)) for array in some])
                mx.eval(runs[-1])
            joined = [mx.concatenate(list(parts), 1) for parts in zip(*runs, strict=True)]
            found |= {w: [array[place] for array in joined] for place, w in enumerate(batch)}
        return found

    def _through_source(self, windows: np.ndarray, exact: range) -> Stream:
        source, plan, budget = self.source, self.plan, self.student.budget
        outer = thinned(source.read(None), source.network, windows)
        dtypes = replace(self.source_dtypes, main=plan.compute_dtype)
        given = self.line.cluster, budget, plan.together, exact, dtypes
        stream = Stream.begin(source.network, outer, windows, *given)
        for index in range(source.network.depth):
            stream = stream.advanced(source.read_block(index, budget).load())
        return stream

    def _start(self, windows: np.ndarray, exact: range) -> Stream:
        student, dtypes = self.student, replace(self.dtypes, main=self.plan.compute_dtype)
        given = Cluster(), student.budget, self.plan.together, exact, dtypes
        return Stream.begin(student.network, student.outer, windows, *given)
