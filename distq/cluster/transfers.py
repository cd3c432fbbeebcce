"""Files between ranks, moved by a thread while the ranks compute.

One rank sends a message under a name, and another receives it, in either order. It arrives as a
file without a name, so not even a crash leaves it behind. The thread never touches MLX.
"""

import contextlib
import itertools
import os
import queue
import tempfile
import threading
import traceback
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from distq.errors import DistqError, temporary_files_in

_CHUNK = 2**21
_BUSY_PAUSE, _IDLE_PAUSE = 0.001, 0.02
_ORDERS = 0  # their tag; each transfer has its own

Task = Iterator[bool]  # each step tells whether it is in the middle of a transfer


@dataclass(frozen=True)
class FileRange:
    """A range of bytes in a file. A path is opened only when the message is sent."""

    file: Path | IO[bytes]
    start: int
    size: int

    @staticmethod
    def of(file: Path | IO[bytes]) -> "FileRange":
        """The range that covers a whole file."""
        if isinstance(file, Path):
            return FileRange(file, 0, file.stat().st_size)
        file.flush()
        return FileRange(file, 0, os.fstat(file.fileno()).st_size)


Message = Sequence[bytes | FileRange]


@dataclass
class _Offer:
    message: Message
    times: int | None


@dataclass(frozen=True)
class Transfers:
    """Sends and receives named messages. ranks: each member's number under `mpirun`."""

    thread: "TransferThread"
    ranks: Sequence[int]

    def send(self, name: str, message: Message, times: int | None = 1) -> None:
        """times: how many ranks may receive it. None: any number."""
        if times != 0:
            self.thread.start(self.thread.offering(name, _Offer(message, times)))

    def receive(self, name: str, sender: int, folder: str | None) -> Future[IO[bytes]]:
        arrival: Future[IO[bytes]] = Future()
        self.thread.start(self.thread.receiving(name, self.ranks[sender], folder, arrival))
        return arrival

    def new_name(self) -> str:
        """For rank 0 to hand out, so that no job or model takes another's message."""
        return f"{next(self.thread.numbers)}:"


@dataclass
class TransferThread:
    channel: Any
    sent_bytes: int = 0
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(_ORDERS + 1))

    def __post_init__(self) -> None:
        self._offers: dict[str, list[_Offer]] = {}
        self._new: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="transfers", daemon=True)

    def start(self, task: Task) -> None:
        self._new.put(task)
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        self._new.put(None)
        if self._thread.ident is not None:
            self._thread.join()

    def offering(self, name: str, offer: _Offer) -> Task:
        self._offers.setdefault(name, []).append(offer)
        yield False

    def receiving(
        self, name: str, sender: int, folder: str | None, arrival: Future[IO[bytes]]
    ) -> Task:
        tag = next(self.numbers)
        yield from _done(self.channel.isend((name, tag), sender, _ORDERS))
        while not self.channel.Iprobe(sender, tag):
            yield False
        try:
            with temporary_files_in(folder):
                file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                # Each chunk follows its size. Sizes end with None, or with why the rest is missing.
                while isinstance(size := (yield from self._next(sender, tag)), int):
                    chunk = bytearray(size)
                    yield from _done(self.channel.Irecv(chunk, sender, tag))
                    file.write(chunk)
                file.flush()
            if size:
                raise DistqError(size)
            arrival.set_result(file)
        except DistqError as error:
            arrival.set_exception(error)

    def _next(self, sender: int, tag: int) -> Generator[bool, None, Any]:
        while not self.channel.Iprobe(sender, tag):
            yield True
        return self.channel.recv(source=sender, tag=tag)

    def _sending(self, name: str, tag: int, receiver: int) -> Task:
        while not self._offers.get(name):
            yield False
        offer, ending = self._offers[name][0], None
        if offer.times is not None:
            offer.times -= 1
            if not offer.times:
                self._offers[name].pop(0)
        try:
            for chunk in _chunks(offer.message):
                yield from _done(self.channel.isend(len(chunk), receiver, tag))
                yield from _done(self.channel.Isend(chunk, receiver, tag))
                self.sent_bytes += len(chunk)
        except OSError as error:
            ending = f"Another rank cannot read {error.filename}: {error.strerror}. Check its disk."
        yield from _done(self.channel.isend(ending, receiver, tag))

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException:  # the ranks would wait for their messages for ever
            traceback.print_exc()
            os._exit(1)

    def _serve(self) -> None:
        from mpi4py import MPI

        tasks: list[Task] = []
        status, busy = MPI.Status(), False
        while True:
            with contextlib.suppress(queue.Empty):
                if (task := self._new.get(timeout=_BUSY_PAUSE if busy else _IDLE_PAUSE)) is None:
                    return
                tasks.append(task)
            while self.channel.Iprobe(tag=_ORDERS, status=status):
                name, tag = self.channel.recv(source=status.source, tag=_ORDERS)
                tasks.append(self._sending(name, tag, status.source))
            steps = [next(task, None) for task in tasks]
            tasks = [task for task, step in zip(tasks, steps, strict=True) if step is not None]
            busy = any(steps)


def _done(request: Any) -> Task:
    while not request.Test():
        yield True


def _chunks(message: Message) -> Iterator[bytes]:
    """Cut a message into chunks to send, joining its small pieces."""
    held = bytearray()
    for piece in message:
        for part in [piece] if isinstance(piece, bytes) else _read(piece):
            held += part
            if len(held) >= _CHUNK:
                yield bytes(held)
                held.clear()
    if held:
        yield bytes(held)


def _read(span: FileRange) -> Iterator[bytes]:
    given, stop = span.file, span.start + span.size
    with given.open("rb") if isinstance(given, Path) else contextlib.nullcontext(given) as file:
        for start in range(span.start, stop, _CHUNK):
            size = min(_CHUNK, stop - start)
            if len(chunk := os.pread(file.fileno(), size, start)) < size:
                raise OSError(0, "it has become shorter", given)
            yield chunk
