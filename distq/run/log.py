"""A JSON Lines log beside the output. Each run of a job appends to it."""

import contextlib
import json
import os
import time
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from distq.backend.device import peak_bytes
from distq.checkpoint.places import log_file
from distq.checkpoint.provenance import Provenance
from distq.cluster import Cluster
from distq.evaluate.replies import Difference
from distq.events import BlockDone, Event, Info, Listener, Notice, Progress, finite
from distq.plan.forecast import Forecast
from distq.run import timing
from distq.run.status import events_in
from distq.settings.job import JobSettings

FORMAT_VERSION = 1
_KINDS = {BlockDone: "block", Info: "info", Notice: "notice"}
_SECONDS_BETWEEN_PROGRESS = 20
invocation: list[str] = []  # the words after `distq`, if a command and not a program runs the job


class RunLog(contextlib.AbstractContextManager["RunLog"]):
    """Passes events on to a listener, and logs them on rank 0 once the job has started."""

    def __init__(self, output: Path, listener: Listener) -> None:
        self.path, self._listener = log_file(output), listener
        self._started = False
        self._early: list[Event] = []
        self._logged_at: dict[str, float] = {}
        self.opened, self._earlier = time.monotonic(), 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Info | Notice) and not self._started:
            self._early.append(event)
        elif type(event) in _KINDS:
            self._write(_KINDS[type(event)], **asdict(event))
        elif isinstance(event, Progress) and event.task in ("Blocks", "Training"):
            now = time.monotonic()
            if now > self._logged_at.get(event.task, 0):
                self._logged_at[event.task] = now + _SECONDS_BETWEEN_PROGRESS
                self._write("progress", **asdict(event))
        self._listener(event)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self._write("error", text=str(error) or type(error).__name__)

    def carry_on(self) -> float:
        """Count on from the last run, which left this job unfinished. Returns its seconds."""
        counts = [event["elapsed"] for event in events_in(self.path) if "elapsed" in event]
        self._earlier = float(counts[-1] if counts else 0)
        return self._earlier

    def start(
        self, settings: JobSettings, cluster: Cluster, plan: Forecast | None = None, blocks: int = 0
    ) -> None:
        """plan, blocks: of a pass over the source. Training has neither."""
        self._started, ranks = cluster.rank == 0, list(map(asdict, cluster.members))
        facts: dict[str, Any] = {"settings": asdict(settings), "ranks": ranks}
        facts |= {"command": invocation, "folder": os.getcwd(), "blocks": blocks}
        self._write("start", format_version=FORMAT_VERSION, **facts)
        for event in self._early:
            self._write(_KINDS[type(event)], **asdict(event))
        if plan:
            self._write("plan", **asdict(plan) | {"layers": len(plan.layers)})

    def end(self, made: dict[str, Any], cluster: Cluster) -> None:
        sent, peaks = zip(
            *cluster.all_gather((cluster.sent_bytes + cluster.transferred_bytes, peak_bytes())),
            strict=True,
        )
        self._write("usage", seconds=timing.take(), sent_bytes=sent, peak_bytes=peaks)
        self._write("end", **made)

    def _write(self, event: str, **facts: Any) -> None:
        if self._started:
            elapsed = round(self._earlier + time.monotonic() - self.opened)
            _append(self.path, event, {"elapsed": elapsed, **facts})


def keep_private(output: Path, record: Provenance) -> None:
    """Log what the checkpoint must not publish: local paths, and hashes of the text."""
    if any((notes := record.private_notes()).values()):
        text = "The inputs' folders, and the marks of the calibration text."
        _append(log_file(output), "info", {"text": text, **notes})


def keep_replies(output: Path, replies: list[Difference]) -> None:
    """Held-out text is the user's, so it goes in the log and in no file of the checkpoint."""
    text = "Held-out replies in which the checkpoint and its source differ."
    _append(log_file(output), "info", {"text": text, "replies": list(map(asdict, replies))})


def last_replies(output: Path) -> list[Difference]:
    kept = [event["replies"] for event in events_in(log_file(output)) if "replies" in event]
    return [Difference(**one) for one in kept[-1]] if kept else []


def _append(log: Path, event: str, facts: dict[str, Any]) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    line = json.dumps(finite({"event": event, "time": now, **facts}))
    # A full disk is reported by the next journal write; the log must not hide that cause.
    with contextlib.suppress(OSError), log.open("a") as file:
        file.write(line + "\n")
