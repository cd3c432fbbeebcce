"""A JSON Lines log beside the output. Each run of a job appends to it."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from distq.checkpoint.places import log_file
from distq.events import BlockDone, Event, Info, Notice

FORMAT_VERSION = 1
_KINDS = {BlockDone: "block", Info: "info", Notice: "notice"}


class RunLog:
    """Nothing is written until `start`, which only rank 0 calls, once the job is accepted."""

    def __init__(self, output: Path) -> None:
        self.path = log_file(output)
        self._started = False
        self._early: list[Event] = []

    def start(self, **facts: Any) -> None:
        self._started = True
        self.write("start", format_version=FORMAT_VERSION, **facts)
        for event in self._early:
            self(event)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Info | Notice) and not self._started:
            self._early.append(event)
        elif type(event) in _KINDS:
            self.write(_KINDS[type(event)], **dataclasses.asdict(event))

    @contextlib.contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.write("error", text=str(error) or type(error).__name__)
            raise

    def write(self, event: str, **facts: Any) -> None:
        if self._started:
            _append(self.path, event, facts)


def note_paths(output: Path, paths: dict[str, str]) -> None:
    """Keep what the output must not publish. paths: by what a fingerprint calls their contents."""
    if paths:
        _append(log_file(output), "info", {"text": "The inputs' folders.", "paths": paths})


def noted_paths(output: Path) -> dict[str, str]:
    """From every log beside the output, which may have been renamed. Its own log holds."""
    own, paths = log_file(output), {}
    for log in [*sorted(output.parent.glob(log_file(Path("*")).name)), own]:
        with contextlib.suppress(OSError):
            for line in log.read_bytes().splitlines():
                # A job that was killed leaves half a line.
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if b'"paths"' in line:
                        paths.update(json.loads(line)["paths"])
    return paths


def _append(log: Path, event: str, facts: dict[str, Any]) -> None:
    time = datetime.now(UTC).isoformat(timespec="seconds")
    line = json.dumps(finite({"event": event, "time": time, **facts}))
    # A full disk is reported by the next journal write; the log must not hide that cause.
    with contextlib.suppress(OSError), log.open("a") as file:
        file.write(line + "\n")


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
