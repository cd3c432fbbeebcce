"""Take windows through a student and back, with all of it on each rank, or a run of parts."""

from dataclasses import dataclass, replace

import mlx.core as mx

from distq.cluster import Cluster
from distq.methods.weights import Weights
from distq.stages.student import Pulls, Student
from distq.tracing.spill import SpillMap
from distq.tracing.streams import Stream


@dataclass(frozen=True)
class Relay:
    """Of the two clusters, one is a single rank.

    line: the ranks that each have a run of parts, and hand a window on as soon as it is through.
    sharers: the ranks that each have all parts, and a share of the windows.
    start: the stream before the first block. teacher: the source's, on the ranks with the head.
    """

    line: Cluster
    sharers: Cluster
    start: Stream
    teacher: Stream

    def run(self, student: Student, windows: range) -> Stream:
        """At the head. Ranks without that get no window."""
        ends = student.run(self._received(student, windows))
        self._hand_on(ends)
        return ends if self._is_last else ends.only(range(0))

    def gradients(self, student: Student, batch: range) -> Weights:
        """Of the mean KL over a batch."""
        trips = []
        for windows in [batch] if self.line.size == 1 else (range(w, w + 1) for w in batch):
            before, after = student.forward(self._received(student, windows))
            self._hand_on(after)
            trips.append(before)
        rank, sums, count = self.line.rank, dict[str, mx.array](), len(trips)
        while trips:
            pulls: Pulls = {} if self._is_last else self.line.carry(None, rank + 1, rank)
            found = student.backward(trips.pop(), self.teacher, pulls, self.sharers)
            if rank:
                self.line.carry(pulls, rank, rank - 1)
            sums = {name: sums.get(name, 0) + one / count for name, one in found.items()}
            mx.eval(sums)
        return sums

    @property
    def _is_last(self) -> bool:
        return self.line.rank == self.line.size - 1

    def _received(self, student: Student, windows: range) -> Stream:
        stream, rank = self.start.only(windows), self.line.rank
        if not rank:
            return stream
        states = SpillMap(stream.budget)
        for window in stream.tokens:
            states.put(window, self.line.carry(None, rank - 1, rank))
        return replace(stream, states=states, index=min(student.parts))

    def _hand_on(self, stream: Stream) -> None:
        for window in () if self._is_last else stream.tokens:
            self.line.carry(stream.states[window], self.line.rank, self.line.rank + 1)
