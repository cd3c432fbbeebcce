"""What passes between rank 0 and the ranks that each take a run of blocks. All goes by post.

So neither side waits for the other, but for the start of a run and for its last result.
"""

import itertools
import json
import tempfile
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import IO, Any

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster, wire
from distq.cluster.post import Post, Stretch
from distq.errors import temporary_files_in
from distq.events import BlockDone, Event, Listener, Notice, Progress, Replayed
from distq.plan.planning import Plan
from distq.run.entries import Entry
from distq.run.journal import Journal
from distq.run.timing import timed
from distq.sources.headers import load_unnamed
from distq.tracing.anatomy import Anatomist
from distq.tracing.network import Network
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.streams import Stream
from distq.tracing.thinning import thinned

_HELD_OUT = "for the score"


@dataclass(frozen=True)
class Mail:
    """One job's post, for trees of arrays. They wait on disk, in the budget's folder."""

    post: Post
    job: str
    budget: Budget

    @staticmethod
    def open(cluster: Cluster, budget: Budget) -> "Mail":
        return Mail(cluster.post, cluster.lead(cluster.post.new_name), budget)

    @timed("exchange")
    def send(self, name: str, trees: Iterable[Any]) -> None:
        with temporary_files_in(self.budget.folder):
            file = tempfile.TemporaryFile(dir=self.budget.folder)  # noqa: SIM115
            for tree in trees:
                wire.dump(tree, file)
            self.post.offer(self.job + name, [Stretch.of(file)])

    def order(self, name: str, sender: int) -> Future[IO[bytes]]:
        return self.post.order(self.job + name, sender, self.budget.folder)

    def send_share(self, owner: int | str, scout: int, stream: Stream) -> None:
        states = ((window, stream.states[window]) for window in stream.tokens)
        self.send(f"stream {owner} {scout}", itertools.chain([len(stream.tokens)], states))

    def states(self, owner: int | str, scouts: Iterable[int]) -> SpillMap:
        """What these ranks sent as their shares."""
        states = SpillMap(self.budget)
        for file in map(_opened, [self.order(f"stream {owner} {s}", s) for s in scouts]):
            for _ in range(wire.load(file)):
                states.put(*wire.load(file))
        return states


class Errands:
    """The scouts' side. Only rank 0 briefs the others, and takes their results.

    start: the quantized stream before the blocks. blocks: those that are in the journal.
    """

    def __init__(
        self,
        journal: Journal,
        start: Stream,
        windows: np.ndarray,
        plan: Plan,
        mail: Mail,
        cluster: Cluster,
        report: Listener,
    ) -> None:
        self._start, self._windows, self._plan, self._mail = start, windows, plan, mail
        self._cluster, self._report, self._depth = cluster, report, plan.work.depth
        self._runs = plan.sharing.layout.runs(self._depth)
        self._awaited: dict[int, list[tuple[int, Future[IO[bytes]]]]] = {}
        self.chains = journal.branches(plan.sharing.layout.cuts)
        self.blocks: dict[int, BlockDone] = {}

    def brief(self, owner: int, original: Stream, probe: Stream) -> None:
        """Send all that a run needs but for its weights."""
        run, mail, finished = self._runs[owner], self._mail, []
        if run.start:
            mail.send_share(owner, self._cluster.rank, original)
        if self._cluster.rank:
            return
        chain = self.chains[run.start]
        for index in run:
            if (entry := chain.resume(f"block-{index}")) is None:
                break
            finished.append(f"block-{index}")
            self.blocks[index] = BlockDone(index, **entry.facts)
            self._report(Replayed(index))
        left = run[len(finished) :]
        entries = finished + [f"survey-{index}" for index in left if self._plan.recipe.sensitivity]
        for name in entries:
            mail.post.offer(mail.job + name, [Stretch.of(chain.file_of(name))])
        tables = [thinned(s.outer, s.network, self._windows) for s in (original, self._start)]
        mail.send(f"brief {owner}", [(self._plan, tables, probe.states[0], entries)])
        self._awaited[owner] = [(i, mail.order(f"made block-{i}", owner)) for i in left]

    def gathered(self, original: Stream) -> Stream:
        """The scouts' shares, for rank 0's own run."""
        if (scouts := self._plan.sharing.layout.scouts) == 1:
            return original
        self._mail.send_share(0, self._cluster.rank, original)
        if self._cluster.rank:
            return replace(original.only(range(0)), states={})
        whole = self._whole(original)
        return replace(whole, states=self._mail.states(0, range(scouts)), index=original.index)

    def take_in(self, scouted: int | None = None) -> None:
        """Journal the results that have come, as far as rank 0 has read the source itself."""
        for owner, awaited in self._awaited.items():
            chain = self.chains[self._runs[owner].start]
            while awaited and awaited[0][0] < (scouted or self._depth) and awaited[0][1].done():
                index, arrival = awaited.pop(0)
                arrays, (facts, source, notices) = wire.load(_opened(arrival))
                chain.check_copy(f"block-{index}", source, self._cluster.name_of(owner))
                chain.record(f"block-{index}", Entry(arrays, facts))
                self.blocks[index] = BlockDone(index, **facts)
                for event in (*notices, self.blocks[index]):
                    self._report(event)
        if scouted is None:
            self._report(Progress("Blocks", len(self.blocks), self._depth))

    @timed("exchange")
    def finish(self) -> tuple[list[BlockDone], Stream]:
        """Wait for the rest. Also returns the held-out windows as the first run left them."""
        self.take_in()
        while arrivals := [awaited[0][1] for awaited in self._awaited.values() if awaited]:
            wait(arrivals, return_when=FIRST_COMPLETED)
            self.take_in()
        held_out, states = self._whole(self._start), self._mail.states(_HELD_OUT, [1])
        held_out = replace(
            held_out.only(self._plan.held_out), states=states, index=len(self._runs[1])
        )
        return [self.blocks[index] for index in range(self._depth)], held_out

    def _whole(self, share: Stream) -> Stream:
        return self._plan.stream(share.network, share.outer, self._windows, Cluster(), share.budget)


class Deputy:
    """An owner's side. It stands in for the journal, and listens for what rank 0 should say."""

    def __init__(self, mail: Mail, rank: int, report: Listener) -> None:
        self._mail, self._rank, self._report = mail, rank, report
        self._ahead: dict[str, Future[IO[bytes]] | None] = {}  # entries on rank 0, in order of use
        self._notices: list[Notice] = []
        self._source, self._held_out = "", range(0)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._notices.append(event)
        self._report(event)

    def briefed(
        self, network: Network, windows: np.ndarray
    ) -> tuple[Plan, Stream, Stream, Anatomist]:
        """Waits for the final plan, both streams and an anatomist, all at the run's start."""
        mail, brief = self._mail, self._mail.order(f"brief {self._rank}", 0)
        plan, (source, stored), probe, names = wire.load(_opened(brief))
        self._ahead, self._held_out = dict.fromkeys(names), plan.held_out
        self._order_next()
        original = plan.stream(network, source, windows, Cluster(), mail.budget)
        layout = plan.sharing.layout
        anatomist = Anatomist(network, source, windows[0], plan.recipe, Cluster())
        if start := layout.runs(network.depth)[self._rank].start:
            states = mail.states(self._rank, range(layout.scouts))
            original = replace(original, states=states, index=start)
            anatomist.probe = replace(anatomist.probe, states={0: probe}, index=start)
        return plan, original, original.with_outer(stored), anatomist

    def finish(self, quantized: Stream) -> None:
        """Only the first run's stream has passed no block of the source."""
        if self._rank == 1:
            self._mail.send_share(_HELD_OUT, 1, quantized.only(self._held_out))

    def check_source(self, part: str, found: str) -> None:
        self._source = found

    def resume(self, name: str) -> Entry | None:
        return self.load(name) if name in self._ahead else None

    def load(self, name: str) -> Entry:
        arrival = self._ahead.pop(name)
        assert arrival is not None
        self._order_next()
        arrays, metadata = load_unnamed(_opened(arrival))
        mx.eval(arrays)
        return Entry(arrays, json.loads(metadata["facts"]))

    def record(self, name: str, entry: Entry) -> Entry:
        told = entry.facts, self._source, self._notices
        self._mail.send(f"made {name}", [(entry.arrays, told)])
        self._notices = []
        return entry

    def _order_next(self) -> None:
        for name in list(self._ahead)[:1]:
            self._ahead[name] = self._mail.order(name, 0)


@timed("exchange")
def _opened(arrival: Future[IO[bytes]]) -> IO[bytes]:
    file = arrival.result()
    file.seek(0)
    return file
