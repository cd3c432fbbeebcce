"""Send trees of arrays between ranks in the background. They wait on disk at either end."""

import itertools
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from distq.cluster import Cluster, wire
from distq.cluster.transfers import FileRange
from distq.errors import temporary_files_in
from distq.run.timing import timed
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.streams import Stream

Arrival = Future[IO[bytes]]


@dataclass(frozen=True)
class Channel:
    """prefix: keeps its messages apart from any other job's. budget: for the streams that come."""

    cluster: Cluster
    prefix: str
    budget: Budget

    @timed("exchange")
    def send(self, name: str, trees: Iterable[Any]) -> None:
        with temporary_files_in(self.budget.folder):
            file = tempfile.TemporaryFile(dir=self.budget.folder)  # noqa: SIM115
            for tree in trees:
                wire.dump(tree, file)
            self.send_file(name, file)

    def send_file(self, name: str, file: Path | IO[bytes]) -> None:
        self.cluster.transfers.send(self.prefix + name, [FileRange.of(file)])

    def receive(self, name: str, sender: int) -> Arrival:
        return self.cluster.transfers.receive(self.prefix + name, sender, self.budget.folder)

    def send_windows(self, stream: Stream, receiver: int, kind: str = "source") -> None:
        states = ((window, stream.states[window]) for window in stream.tokens)
        name = f"{kind} windows {receiver} {self.cluster.rank}"
        self.send(name, itertools.chain([len(stream.tokens)], states))

    def receive_windows(self, senders: range, kind: str = "source") -> SpillMap:
        """The states of the windows that the senders have sent to this one."""
        states = SpillMap(self.budget)
        arrivals = [self.receive(f"{kind} windows {self.cluster.rank} {r}", r) for r in senders]
        for file in map(opened, arrivals):
            for _ in range(wire.load(file)):
                states.put(*wire.load(file))
        return states


@timed("exchange")
def opened(arrival: Arrival) -> IO[bytes]:
    """Waits for it."""
    file = arrival.result()
    file.seek(0)
    return file
