"""Give each rank its share of the blocks.

By windows, every rank gets all blocks, and the whole cluster. By blocks, each gets a run of them
and a cluster of one. The source's stream is taken to the start of each run, and sent to that run's
worker. A worker keeps a journal of its own, whose entries go to rank 0's as they are made. Rank 0
takes the last run. Neither side waits, but for a run's start and its last result.
"""

import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distq.cluster import Cluster, wire
from distq.evaluate.baseline import Plain
from distq.events import BlockDone, Event, Listener, Notice, Progress, Replayed
from distq.parallel import forwarding
from distq.parallel.channel import Arrival, Channel, opened
from distq.parallel.weights import SharedModel
from distq.run import resume
from distq.run.journal import Entry
from distq.run.output import Output
from distq.run.timing import timed
from distq.run.workspace import Workspace
from distq.tracing.model import StoredBlock
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream
from distq.tracing.wiring import Tracer


class Streams(NamedTuple):
    """The windows before a block: in the source, in its probe, and in each output's model.

    plain: the held-out ones in each baseline. If ranks take runs of blocks, only rank 0 has those.
    """

    original: Stream
    tracer: Tracer
    quantized: list[Stream]
    plain: list[Plain]


@dataclass(frozen=True)
class Run:
    """What the job's loop is given on one rank. source: on the cluster that shares these blocks.

    blocks: their numbers. Whatever must travel does so as they are drawn. stop: the one after them.
    """

    source: SharedModel
    outputs: list[Output]
    blocks: Iterable[int]
    stop: int

    @timed("reading")
    def read(self, index: int, budget: Budget) -> StoredBlock:
        check = resume.source_check(self.outputs, f"block-{index}", self.source)
        then = index + 1 if index + 1 < self.stop else -1
        return self.source.read_block(index, budget, then, check)


def share(
    lead: Callable[[], tuple[list[Output], Streams]],
    source: SharedModel,
    outputs: list[Output],
    windows: np.ndarray,
    budget: Budget,
    report: Listener,
) -> tuple[Run, Streams]:
    """This rank's run, and the streams at its first block.

    lead: on a leader, gives the outputs with their final plans, and the streams before block 0.
    """
    cluster, depth, layout = source.cluster, source.network.depth, outputs[0].plan.sharing.layout
    if not layout.by_blocks:
        outputs, streams = lead()
        return Run(source, outputs, _with_progress(range(depth), report), depth), streams
    channel = Channel(cluster, cluster.lead(cluster.transfers.new_name), budget)
    if cluster.rank < layout.leaders:
        outputs, streams = lead()
        unmoved = streams.plain
        if layout.ahead:  # the probe alone is left to forward
            streams = streams._replace(original=streams.original.only(()), plain=[])
        streams, results = _lead(
            source.on(streams.tracer.cluster), outputs, streams, channel, report
        )
    elif layout.ahead:
        forwarding.ahead(source.on(Cluster()), outputs, windows, channel)
    source, own = source.on(Cluster()), layout.runs(depth)[cluster.rank]
    if cluster.rank:
        return _work(source, outputs, own, windows, channel)
    original, plain = streams.original, streams.plain
    if layout.ahead:
        plain = [forwarding.arrived(one, own.start, layout, channel) for one in unmoved]
    if layout.ahead or layout.leaders > 1:  # other ranks have forwarded windows
        whole = outputs[0].plan.stream(source.network, original.outer, windows, Cluster(), budget)
        states = channel.receive_windows(layout.forwarders)
        original = replace(whole, states=states, index=own.start)
    tracer = replace(streams.tracer, cluster=Cluster())
    quantized = [original.with_outer(stream.outer) for stream in streams.quantized]
    return Run(source, outputs, results.collecting(own), depth), Streams(
        original, tracer, quantized, plain
    )


def _with_progress(blocks: range, report: Listener) -> Iterator[int]:
    for done, index in enumerate(blocks):
        report(Progress("Blocks", done, len(blocks)))
        yield index
    report(Progress("Blocks", len(blocks), len(blocks)))


@timed("forwarding")
def _lead(
    source: SharedModel,
    outputs: list[Output],
    streams: Streams,
    channel: Channel,
    report: Listener,
) -> tuple[Streams, "_Results"]:
    """Take the streams to the last run, and start each worker on the way."""
    (original, tracer, quantized, plain), rank = streams, channel.cluster.rank
    layout, journal = outputs[0].plan.sharing.layout, outputs[0].journal
    *runs, (_, last) = layout.runs(source.network.depth).items()
    results, reading = _Results(source, channel, report, []), Run(source, outputs, (), last.start)
    read_ahead = forwarding.checksums(layout, channel)
    resume.require_same_source(journal, "embeddings", read_ahead["embeddings"], source)
    for worker, run in runs:
        if run.start and rank in layout.forwarders:
            channel.send_windows(original, worker)
        if rank == 0:
            outers = [stream.outer for stream in (original, *quantized)]
            entries = [results.expect(n, output, worker, run) for n, output in enumerate(outputs)]
            facts = [(output.plan, output.journal.done) for output in outputs]
            channel.send(f"task {worker}", [(facts, outers, tracer.probe.states[0], entries)])
        for index in run:
            source.prefetch(index, keep=worker == rank)
            weights = (block := reading.read(index, original.budget)).load()
            part = f"block-{index}"
            resume.require_same_source(journal, part, read_ahead[part], source)
            original, tracer = original.advanced(weights), tracer.advanced(weights)
            del weights
            plain = [one.advanced(block) for one in plain]
            del block  # before the next block's are read
            results.collect(until=index + 1)
            report(Progress("Starting the other ranks", index + 1, last.start))
    if source.cluster.size > 1:
        channel.send_windows(original, 0)
    return Streams(original, tracer, quantized, plain), results


@dataclass(frozen=True)
class _Results:
    """On rank 0. awaited: for each output and worker, the blocks that have yet to come."""

    source: SharedModel
    channel: Channel
    report: Listener
    awaited: list[tuple[Output, int, list[tuple[int, Arrival]]]]

    def expect(self, number: int, output: Output, worker: int, run: range) -> list[str]:
        """Send the worker the journal's entries that it needs, and return their names."""
        finished = list(itertools.takewhile(lambda i: output.journal.read(f"block-{i}"), run))
        left, names = run[len(finished) :], [f"block-{index}" for index in finished]
        names += [f"survey-{index}" for index in left if output.plan.recipe.sensitivity]
        for name in names:
            self.channel.send_file(f"{number} {name}", output.journal.file_of(name))
        for index in finished:
            output.report(Replayed(index))
        arrivals = [(i, self.channel.receive(f"{number} result {i}", worker)) for i in left]
        self.awaited.append((output, worker, arrivals))
        return names

    def collect(self, until: int) -> None:
        """Journal the results that have come, of those blocks that rank 0 has read itself."""
        for output, worker, arrivals in self.awaited:
            while arrivals and arrivals[0][0] < until and arrivals[0][1].done():
                index, arrival = arrivals.pop(0)
                arrays, (facts, checksum, notices) = wire.load(opened(arrival))
                copies = {self.channel.cluster.name_of(worker): checksum}
                resume.require_same_source(output.journal, f"block-{index}", copies, self.source)
                output.journal.write(f"block-{index}", Entry(arrays, facts))
                for event in (*notices, BlockDone(index, **facts)):
                    output.report(event)

    def collecting(self, own: range) -> Iterator[int]:
        """Rank 0's own blocks. It ends once every worker's results are in too."""
        for index in own:
            self._collect_all(own.stop - index)
            yield index
        while waiting := self._collect_all(0):
            with timed("exchange"):
                wait(waiting, return_when=FIRST_COMPLETED)

    def _collect_all(self, own_left: int) -> list[Arrival]:
        self.collect(until=(depth := self.source.network.depth))
        left = {index for *_, arrivals in self.awaited for index, _ in arrivals}
        self.report(Progress("Blocks", depth - len(left) - own_left, depth))
        return [arrivals[0][1] for *_, arrivals in self.awaited if arrivals]


def _work(
    source: SharedModel, asked: list[Output], run: range, windows: np.ndarray, channel: Channel
) -> tuple[Run, Streams]:
    """Wait for a worker's task."""
    source.prefetch(run.start)
    network, task = source.network, channel.receive(f"task {channel.cluster.rank}", 0)
    facts, (outer, *stored), state, entries = wire.load(opened(task))
    scratch = tempfile.TemporaryDirectory(prefix="distq-", dir=channel.budget.folder)
    notices: list[Notice] = []

    def report(event: Event) -> None:
        notices.extend([event] if isinstance(event, Notice) else [])
        asked[0].report(event)

    outputs = []
    for number, (output, (plan, done)) in enumerate(zip(asked, facts, strict=True)):
        (workspace := Workspace(Path(scratch.name, str(number)))).make_folders()
        outputs.append(
            Output(plan, replace(output.journal, workspace=workspace, done=done), report)
        )

    def entries_of(index: int) -> list[tuple[Path, Arrival]]:
        return [
            (output.journal.file_of(name), channel.receive(f"{number} {name}", 0))
            for number, output in enumerate(outputs)
            for name in (f"block-{index}", f"survey-{index}")
            if name in entries[number]
        ]

    def blocks() -> Iterator[int]:
        arriving = entries_of(run.start)
        for index in _with_progress(run, report):
            for file, arrival in arriving:
                with outputs[0].journal.workspace.writing(), file.open("wb") as copy:
                    shutil.copyfileobj(opened(arrival), copy)
            arriving = entries_of(index + 1)
            yield index
            for number, journal in enumerate(output.journal for output in outputs):
                if (name := f"block-{index}") not in entries[number]:
                    entry = journal.peek(name)
                    checksum = journal.peek(f"source-{name}").facts["checksum"]
                    channel.send(
                        f"{number} result {index}",
                        [(entry.arrays, (entry.facts, checksum, notices))],
                    )
                    notices.clear()
                journal.workspace.clear()
        scratch.cleanup()

    plan = outputs[0].plan
    original = plan.stream(network, outer, windows, Cluster(), channel.budget)
    probe = Tracer.probe_of(network, outer, windows[0], Cluster())
    if run.start:
        states = channel.receive_windows(plan.sharing.layout.forwarders)
        original = replace(original, states=states, index=run.start)
        probe = replace(probe, states={0: state}, index=run.start)
    streams = Streams(
        original, Tracer(probe, plan.recipe, Cluster()), [*map(original.with_outer, stored)], []
    )
    return Run(source, outputs, blocks(), run.stop), streams
