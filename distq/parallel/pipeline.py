"""Pass windows along ranks that each hold a run of a model's parts, and gradients back."""

from dataclasses import dataclass, field, replace

import mlx.core as mx

from distq.cluster import Cluster
from distq.cluster.collectives import owner_of
from distq.methods.weights import Weights
from distq.plan.sharing import Sharing
from distq.tracing.spill import SpillMap
from distq.tracing.streams import Stream

ByWindow = dict[int, list[mx.array]]  # the gradients of each window's state


@dataclass(frozen=True)
class Pipeline:
    """By default it has one rank, which holds every part and sends nothing."""

    ranks: Cluster = field(default_factory=Cluster)

    def owner(self, part: int, depth: int) -> int:
        """Of a block, or at `depth` of the head."""
        return min(part * self.ranks.size // depth, self.ranks.size - 1)

    def receive(self, start: Stream, index: int) -> Stream:
        """The windows of `start` as they reach this rank's first part, `index`."""
        if not (rank := self.ranks.rank):
            return start
        states = SpillMap(start.budget)
        for window in start.tokens:
            states.put(window, self.ranks.carry(None, rank - 1, rank))
        return replace(start, states=states, index=index)

    def send(self, stream: Stream) -> Stream:
        """Returns the windows that stay here, which on the last rank are all of them."""
        if (rank := self.ranks.rank) == self.ranks.size - 1:
            return stream
        for window in stream.tokens:
            self.ranks.carry(stream.states[window], rank, rank + 1)
        return stream.only(range(0))

    def receive_gradients(self) -> ByWindow:
        rank = self.ranks.rank
        return self.ranks.carry(None, rank + 1, rank) if rank < self.ranks.size - 1 else {}

    def send_gradients(self, gradients: ByWindow) -> None:
        self.ranks.carry(gradients, self.ranks.rank, max(self.ranks.rank - 1, 0))

    def to_first(self, arrays: Weights, owner: int) -> Weights:
        """The owner's arrays, on the first rank."""
        return self.ranks.carry(arrays, owner, 0) or {}


def dealt_for_distillation(
    teacher: Stream, count: int, sharing: Sharing, cluster: Cluster
) -> Stream:
    """The source's stream at the head, with each of `count` windows where its loss is computed."""
    ranks = sharing.distilling
    if sharing.layout.by_blocks:  # only rank 0's stream has come so far, and has the whole head
        teacher = replace(
            teacher.only(range(count * (cluster.rank == 0))), index=teacher.network.depth
        )
        if len(ranks) > 1:
            teacher = teacher.with_outer(cluster.lead_arrays(teacher.outer.copy))
    elif len(ranks) == cluster.size and not sharing.spreads:
        return teacher
    held, shares = cluster.all_gather(list(teacher.tokens)), tuple(cluster.shares[r] for r in ranks)
    holders = {window: rank for rank, windows in enumerate(held) for window in windows}
    tokens, states = {}, SpillMap(teacher.budget)
    for window in range(count):
        mine = (
            (teacher.tokens[window], teacher.states[window]) if window in teacher.tokens else None
        )
        destination = ranks[-1 if sharing.spreads else owner_of(window, shares)]
        arrived = cluster.carry(mine, holders[window], destination)
        if destination == cluster.rank:
            tokens[window] = arrived[0]
            states.put(window, arrived[1])
    return replace(teacher, tokens=tokens, states=states, batches=[(w,) for w in tokens])
