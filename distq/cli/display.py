"""Rank 0's terminal: live bars where there is one, plain lines where there is not."""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, Self

from rich import progress as bars
from rich.console import Console, RenderableType
from rich.text import Text

from distq.cli.remarks import Tolerant, remark
from distq.cli.terminal import reaches_terminal
from distq.cluster import Cluster
from distq.evaluate import wording
from distq.events import BlockDone, Event, Info, Notice, Progress, Replayed, finite

JSON_VERSION = 1
_SECONDS_BETWEEN_LINES = 30


@dataclasses.dataclass
class _Task:
    bar: bars.TaskID
    started: float
    first: int
    done: int = 0
    total: int = 0


class _Bars(bars.Progress):
    """Bars that suit mpirun, which forwards only whole lines, and kills without warning."""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        yield Text()

    def start(self) -> None:
        super().start()
        self.console.show_cursor()


class Display:
    """Call it with events. On other ranks it shows nothing."""

    def __init__(self, cluster: Cluster, as_json: bool) -> None:
        leads = cluster.rank == 0
        self._cluster, self._as_json = cluster, as_json
        self._console = _console(sys.stderr, leads)
        self._results = _console(sys.stdout, leads)
        # mpirun keeps no order between two streams, so clearing the bars could erase a result.
        if as_json or (self._results.is_terminal and self._console.is_terminal):
            self._results = self._console
        self._bars = _Bars(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.fields[left]}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[str, _Task] = {}
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.live.stop()

    def __call__(self, event: Event) -> None:
        match event:
            case Info(message):
                self.say(message)
            case Notice(message):
                self.say(f"Note: {message}", "yellow")
            case Progress():
                self._advance(event)
            case BlockDone():
                self.say(str(event))
            case Replayed(index, size):
                self.say(f"{size}Block {index:>2}  from the journal")
                for task in self._tasks.values():  # its speed says nothing about the rest
                    task.started, task.first = time.monotonic(), task.done + 1

    def say(self, message: str, style: str = "") -> None:
        self._console.print(Text(wording.printable(message), style), soft_wrap=True)

    def warn(self, message: str) -> None:
        """Something about this rank's own host, so any rank may say it."""
        if os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", "0") == "0":
            remark(f"Note: {message}")

    def row(self, name: str, value: str, style: str = "") -> None:
        """A line of the result."""
        self.line(Text.assemble((f"{name:<17}", "bold"), (wording.printable(value), style)))

    def line(self, line: Text) -> None:
        self._bars.live.stop()
        self._results.print(line, soft_wrap=True)

    def document(self, facts: dict[str, Any]) -> None:
        if self._as_json and self._cluster.rank == 0:
            print(json.dumps(finite({"format_version": JSON_VERSION, **facts}), indent=2))

    def _advance(self, event: Progress) -> None:
        now = time.monotonic()
        if event.task not in self._tasks:
            self._bars.start()
            bar = self._bars.add_task(event.task, total=event.total, left="")
            self._tasks[event.task] = _Task(bar, now, event.done)
        task = self._tasks[event.task]
        task.done, task.total = event.done, event.total
        left = ""
        if event.done > task.first:
            seconds = (now - task.started) / (event.done - task.first) * (event.total - event.done)
            left = f"{wording.duration(seconds)} left"
        self._bars.update(task.bar, completed=event.done, left=left)
        outermost = event.task == next(iter(self._tasks))
        if event.done == event.total:
            self._bars.remove_task(self._tasks.pop(event.task).bar)
        elif self._bars.disable and outermost and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self.say(f"{event.task}: {event.done} of {event.total}{', ' if left else ''}{left}")
        under_way = (
            f"{name}, {task.done} of {task.total} done" for name, task in self._tasks.items()
        )
        self._cluster.note("; ".join(under_way) or f"the step after {event.task}")


def _console(stream: Any, leads: bool) -> Console:
    terminal = leads and reaches_terminal(stream)
    file: Any = Tolerant(stream)
    return Console(file=file, force_terminal=terminal, quiet=not leads, highlight=False)
