"""Several ranks: mpi4py carries control messages, and `mx.distributed` carries tensors."""

import contextlib
import copy
import itertools
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np

from distq.cluster import guard, transport, wire
from distq.cluster.collectives import Arrays, Cluster, Link, T
from distq.cluster.members import Member
from distq.cluster.transfers import Transfers, TransferThread
from distq.cluster.watchdog import Watchdog
from distq.errors import DistqError, paths_explained

_FAILURE_GRACE_SECONDS = 3.0
_PINGS, _PROBE_SECONDS, _MOST_PROBE_BYTES = 30, 0.2, 2**23
_INT16_TOP = 2**15 - 1


class MpiCluster(Cluster):
    def __init__(self, launched: int, timeout: float) -> None:
        self._timeout = timeout
        rank = os.environ.get("OMPI_COMM_WORLD_RANK")
        self._guard = guard.Guard(f"rank {rank} on {socket.gethostname()}", timeout)
        try:
            group, self._world = transport.connect_mpi(launched)
        except DistqError:
            self._guard.expect_end()
            raise
        self._bind(group, self._world)
        self._world_ranks = list(range(self.size))
        self._beats = self._world.Dup()
        self._thread = TransferThread(self._world.Dup())
        self.members = self.all_gather(Member.here())
        self._watchdog = Watchdog(self._beats, timeout, self._lose)
        self.note(self.activity)

    def _bind(self, group: mx.distributed.Group, communicator: Any) -> None:
        self._group = self._mpi_group = group
        self.rank, self.size = group.rank(), group.size()
        self.shares = (1,) * self.size
        self._control, self._failures = communicator.Dup(), communicator.Dup()

    @property
    def transferred_bytes(self) -> int:
        return self._thread.sent_bytes

    @property
    def transfers(self) -> Transfers:
        return Transfers(self._thread, self._world_ranks)

    def use_backend(self, name: str) -> None:
        self._group, self.backend = self._mpi_group, name
        if name != "mpi" and self.size > 1:
            self._guard.tell(guard.JOINING)  # MLX would wait for a neighbour for ever
            try:
                self._group = transport.connect_other(name, self, self._world_ranks)
            finally:
                self._guard.tell(self.activity)

    def within(self, ranks: Sequence[int], work: Callable[[Cluster], T]) -> T:
        if len(ranks) == self.size:
            return work(self)
        inside = self.rank in ranks
        _wait(self._control.Ibarrier())
        some = copy.copy(self)
        some._bind(self._mpi_group.split(inside, self.rank), self._control.Split(inside, self.rank))
        some.backend, some._world_ranks = "mpi", [self._world_ranks[rank] for rank in ranks]
        some.members = [self.members[rank] for rank in ranks]
        some.shares = tuple(self.shares[rank] for rank in ranks)
        outcome: T | DistqError | None = None
        try:
            outcome = work(some) if inside else None
        except DistqError as error:
            if not some.all_fail_too():
                raise
            outcome = error
        self.sent_bytes = some.sent_bytes
        return self._leads(outcome)

    def note(self, activity: str) -> None:
        self.activity = activity
        self._watchdog.note(activity)
        self._guard.tell(activity)

    def lead(self, work: Callable[[], T]) -> T:
        outcome: T | DistqError | None = None
        if self.rank == 0:
            try:
                with paths_explained():
                    outcome = work()
            except DistqError as error:
                outcome = error
        return self._leads(outcome)

    def _leads(self, outcome: T | DistqError | None) -> T:
        _wait(self._control.Ibarrier())
        outcome = self._control.bcast(outcome)
        if isinstance(outcome, DistqError):
            raise outcome
        return cast(T, outcome)

    def lead_arrays(self, work: Callable[[], Arrays]) -> Arrays:
        arrays: Arrays = {}

        def describe() -> wire.Kinds:
            arrays.update(work())
            mx.eval(arrays)
            return wire.kinds_of(arrays)

        kinds = self.lead(describe)
        arrays |= wire.blank(kinds) if self.rank else {}
        for spans in wire.messages(map(wire.octets, arrays.values())):
            # MLX has no broadcast; adding zeros to the words is one.
            received = self._collective(mx.distributed.all_sum, wire.words(spans))
            wire.scatter(received, spans if self.rank else [])
        return arrays

    def sum_for(self, ranks: Callable[[str], Sequence[int]], terms: Iterable[Arrays]) -> Arrays:
        sums = super().sum_for(ranks, terms)
        for name in sums:
            sums[name] = mx.contiguous(sums[name] * 1)  # a copy of our own, to be written over
            mx.eval(sums[name])
        # A rank that had no window knows no shapes.
        for theirs in self.all_gather(wire.kinds_of(sums)):
            sums |= wire.blank({name: kind for name, kind in theirs.items() if name not in sums})
        by_ranks: dict[tuple[int, ...], list[np.ndarray]] = {}
        for name in sorted(sums):
            by_ranks.setdefault(tuple(ranks(name)), []).append(np.asarray(sums[name]).reshape(-1))
        for wanted_by, flats in by_ranks.items():
            for spans in wire.messages(flats):
                self._add_up(spans, wanted_by)
        return {name: sums[name] for name in sorted(sums) if self.rank in ranks(name)}

    def _add_up(self, spans: wire.Spans, ranks: tuple[int, ...]) -> None:
        """Sum the spans over all ranks, in place on `ranks`. MLX has no sum that only some get."""
        message = np.concatenate(spans)
        if len(ranks) == self.size:
            wire.scatter(self._collective(mx.distributed.all_sum, mx.array(message)), spans)
            return
        total = np.empty_like(message)
        self._control.Reduce(message, total if self.rank == ranks[0] else None, root=ranks[0])
        self.sent_bytes += message.nbytes * (self.rank != ranks[0])
        for sender, receiver in itertools.pairwise(ranks):
            if self.rank == sender:
                self._control.Send(total, receiver)
                self.sent_bytes += total.nbytes
            elif self.rank == receiver:
                self._control.Recv(total, sender)
        wire.scatter(mx.array(total), spans)

    def all_sum_coarsely(self, terms: Iterable[Arrays]) -> Arrays:
        sums = {name: a for name, a in super().sum_for(lambda _: (), terms).items() if a.size}
        peaks = {name: mx.abs(array).max() for name, array in sums.items()}
        mx.eval(peaks)
        greatest: dict[str, float] = {}
        for theirs in self.all_gather({name: float(peak) for name, peak in peaks.items()}):
            for name, peak in theirs.items():
                greatest[name] = float(np.maximum(greatest.get(name, 1e-30), peak))  # keeps NaN
        units = {name: peak / (_INT16_TOP // self.size - 1) for name, peak in greatest.items()}
        steps = {name: mx.round(sums[name] / units[name]).astype(mx.int16) for name in sums}
        totals = {name: total * units[name] for name, total in self.all_sum([steps]).items()}
        mx.eval(totals)
        return totals

    def all_gather(self, value: T) -> list[T]:
        _wait(self._control.Ibarrier())
        return list(self._control.allgather(value))

    def share(self, arrays: Arrays) -> Arrays:
        mx.eval(arrays)
        kinds = enumerate(self.all_gather(wire.kinds_of(arrays)))
        by_rank = [arrays if rank == self.rank else wire.blank(theirs) for rank, theirs in kinds]
        turns = (wire.messages(map(wire.octets, held.values()), self.size) for held in by_rank)
        for turn in itertools.zip_longest(*turns, fillvalue=[]):
            mine = wire.words(turn[self.rank], max(sum(map(len, spans)) for spans in turn))
            gathered = self._collective(mx.distributed.all_gather, mine).reshape(self.size, -1)
            for rank, spans in enumerate(turn):
                wire.scatter(gathered[rank], spans if rank != self.rank else [])
        return {name: array for held in by_rank for name, array in held.items()}

    def carry(self, tree: Any, source: int, destination: int) -> Any:
        if source == destination or self.rank not in (source, destination):
            return tree
        # A ring reaches only neighbours, so these always go by MPI.
        route: dict[str, Any] = {"group": self._mpi_group, "stream": mx.cpu}
        if self.rank == source:
            skeleton, arrays = wire.take_apart(tree)
            self._control.send((skeleton, wire.kinds_of(arrays)), destination)
            for words in map(wire.words, wire.messages(map(wire.octets, arrays.values()))):
                mx.eval(mx.distributed.send(words, destination, **route))
                self.sent_bytes += words.nbytes
            return None
        skeleton, kinds = self._control.recv(source=source)
        arrays = wire.blank(kinds)
        for spans in wire.messages(map(wire.octets, arrays.values())):
            wire.scatter(mx.distributed.recv_like(wire.words(spans), source, **route), spans)
        return wire.put_together(skeleton, arrays)

    def all_fail_too(self) -> bool:
        return _wait(self._failures.Ibarrier(), _FAILURE_GRACE_SECONDS)

    def abort(self, status: int) -> None:
        self._guard.expect_end()
        self._world.Abort(status)

    def leave(self) -> None:
        _wait(self._control.Ibarrier())
        self._watchdog.stop()
        self._thread.stop()
        self._guard.tell(guard.LEAVING)

    def measure_link(self) -> Link | None:
        link = None
        for peer in range(1, self.size):
            _wait(self._control.Ibarrier())
            if self.rank in (0, peer):
                latency = min(self._round_trip(peer, 1) for _ in range(_PINGS)) / 2
                rate = self._rate(peer)
                link = Link(rate, latency) if self.rank else None
        return link

    def _rate(self, peer: int) -> float:
        """Measure a link with ever larger messages, so that a slow one takes only seconds."""
        size, other = _MOST_PROBE_BYTES // 64, 0 if self.rank else peer
        while True:
            seconds = min(self._round_trip(peer, size) for _ in range(2))
            seconds = max(seconds, self._control.sendrecv(seconds, other, source=other))
            if seconds > _PROBE_SECONDS or size == _MOST_PROBE_BYTES:
                return 2 * size / seconds
            size *= 4

    def _round_trip(self, peer: int, size: int) -> float:
        message, start = bytearray(size), time.perf_counter()
        if self.rank == 0:
            self._control.Recv(message, peer)
            self._control.Send(message, peer)
        else:
            self._control.Send(message, 0)
            self._control.Recv(message, 0)
        return time.perf_counter() - start

    def _lose(self, rank: int, activity: str, silence: float) -> None:
        """Called by the watchdog's thread, while the main one may be stuck in a collective."""
        self._guard.expect_end()
        with contextlib.suppress(OSError):
            print(
                f"distq: error: {self.name_of(rank)} has been silent for {silence:.0f} s: it is "
                f"frozen, asleep or cut off. It was at: {activity}. Repeat the command to carry "
                "on, with or without that host.",
                file=sys.stderr,
                flush=True,
            )
        guard.outlast_launcher(self._timeout)
        os._exit(1)

    def _collective(self, collective: Callable[..., mx.array], message: mx.array) -> mx.array:
        """Metal kills a GPU that waits, so a collective runs alone, on the CPU stream."""
        mx.eval(message)
        result = collective(message, group=self._group, stream=mx.cpu)
        mx.eval(result)
        # What a ring or a pairwise exchange sends: all others' parts, and for a sum, twice.
        laps = 2 if result.size == message.size else 1
        self.sent_bytes += laps * result.nbytes * (self.size - 1) // self.size
        return result


def _wait(request: Any, seconds: float = math.inf) -> bool:
    """Sleep until a request is done; MPI's own wait would spin a core through a download."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(0.05, waited / 50))
    return True
