"""Pass hidden states along ranks that each hold a run of a model's parts, and gradients back.

Messages travel in the background, so no rank waits for a link unless it has nothing else to do.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from distq.cluster import Cluster, wire
from distq.parallel.channel import Channel, opened
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.streams import Stream


@dataclass(frozen=True)
class Pipeline:
    """runs: by rank, its parts. The head is part `depth`. One rank alone sends nothing."""

    channel: Channel
    runs: tuple[range, ...]

    @staticmethod
    def of(cluster: Cluster, runs: tuple[range, ...], budget: Budget) -> "Pipeline":
        name = cluster.lead(cluster.transfers.new_name) if cluster.size > 1 else ""
        return Pipeline(Channel(cluster, name, budget), runs)

    @property
    def cluster(self) -> Cluster:
        return self.channel.cluster

    @property
    def own(self) -> range:
        return self.runs[self.cluster.rank]

    @property
    def last(self) -> int:
        return self.cluster.size - 1

    @property
    def ranks_after(self) -> int:
        return self.last - self.cluster.rank

    def send(self, what: str, number: int, tree: Any, receiver: int) -> None:
        self.channel.send(f"{what} {number} {receiver}", [tree])

    def expect(self, what: str, count: int, sender: int) -> Iterator[Any]:
        """So many messages, which start to travel as soon as they are sent."""
        names = (f"{what} {number} {self.cluster.rank}" for number in range(count))
        arrivals = [self.channel.receive(name, sender) for name in names]
        return (wire.load(opened(arrivals.pop(0))) for _ in range(count))

    def entering(self, starts: list[Stream]) -> Iterator[Stream]:
        """Streams that stand before the first block, as they reach this rank's first part."""
        if not (rank := self.cluster.rank):
            return iter(starts)

        def arrived(start: Stream, by_window: list[Any]) -> Stream:
            states = SpillMap(start.budget)
            for window, state in zip(start.tokens, by_window, strict=True):
                states.put(window, state)
            return replace(start, states=states, index=self.own.start)

        return map(arrived, starts, self.expect("states", len(starts), rank - 1))

    def pass_on(self, number: int, stream: Stream) -> None:
        if self.ranks_after:
            states = [stream.states[window] for window in stream.tokens]
            self.send("states", number, states, self.cluster.rank + 1)

    def to_the_last(self, own: dict[int, Any]) -> dict[int, Any]:
        """What all ranks have by window, on the last rank."""
        for rank in range(self.last):
            theirs = self.cluster.carry(list(own.items()), rank, self.last)
            own = own if self.ranks_after else own | dict(theirs)
        return {} if self.ranks_after else own
