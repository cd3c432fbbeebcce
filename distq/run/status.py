"""How a job stands, from its log, its journal and its lock. This loads without MLX."""

import contextlib
import fcntl
import json
import os
import shlex
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from distq.checkpoint import places
from distq.errors import UsageError
from distq.settings.checks import parse_duration

Event = dict[str, Any]


@dataclass(frozen=True)
class Status:
    """state: running, stopped or finished. hosts: one for each rank. ends: an ISO time.

    cause: of a stop, if the job could still log it. command: that carries it on.
    """

    checkpoint: str
    state: str
    progress: str
    hosts: list[str] = field(default_factory=list)
    ends: str | None = None
    cause: str | None = None
    command: str | None = None


def of(name: str) -> list[Status]:
    """For an output, or for each size of a family."""
    output = Path(name).expanduser().resolve()
    inside = (str(log) for log in sorted(output.glob(places.log_file(Path("*")).name)))
    members = [Path(log.removesuffix(places.log_file(Path("")).name)) for log in inside]
    members += [output / work.name[1:].removesuffix(".distq-work") for work in _works_in(output)]
    known = [one for one in dict.fromkeys([output, *members]) if _has_a_job(one)]
    if not known:
        raise UsageError(f"No job has written to {name}. Give the --mlx-path that it was given.")
    return list(map(_status, known))


def events_in(log: Path) -> list[Event]:
    """A job that was killed leaves half a line, which is passed over."""
    found = []
    for line in log.read_bytes().splitlines() if log.exists() else ():
        with contextlib.suppress(ValueError):
            found.append(json.loads(line))
    return [event for event in found if isinstance(event, dict) and "event" in event]


def _works_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(".?*.distq-work"))


def _has_a_job(output: Path) -> bool:
    traces = places.log_file(output), places.work_folder(output), output / "distq.json"
    return any(map(Path.exists, traces))


def _status(output: Path) -> Status:
    events, is_running = events_in(places.log_file(output)), _is_locked(places.work_folder(output))
    starts = [place for place, event in enumerate(events) if event["event"] == "start"]
    run = events[starts[-1] :] if starts else []
    last = {event["event"]: event for event in run}
    if not run or "end" in last or (is_running and "error" in last):
        hosts = _hosts(run[0]) if run else []
        if is_running:
            return Status(str(output), "running", "reading its inputs, or checking its result")
        if not _is_due(output) and (output / "config.json").exists():
            return Status(str(output), "finished", _figures(last.get("end", {})), hosts)
        if not run or not _is_due(output):
            progress = "its checkpoint is gone" if run else "it had not begun"
            return Status(str(output), "stopped", progress, hosts, command=_command(run))
    if total := run[0].get("blocks"):
        done = len(list(places.work_folder(output).glob("block-*.safetensors")))
        progress = "training is due" if "end" in last else f"{done} of {total} blocks are done"
    elif step := last.get("progress"):
        progress = f"{step['done'] / step['total']:.0%} of its training is done"
    else:
        progress = "it is at its start"
    if is_running:
        return Status(str(output), "running", progress, _hosts(run[0]), _ending(run))
    cause = last["error"]["text"] if "error" in last else "it was killed, or its machine stopped"
    cause = "it was interrupted" if cause == KeyboardInterrupt.__name__ else cause
    return Status(str(output), "stopped", progress, _hosts(run[0]), None, cause, _command(run))


def _is_locked(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _is_due(output: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return "due" in json.loads((output / "distq.json").read_bytes())["training"]
    return False


def _hosts(start: Event) -> list[str]:
    return [rank["host"] for rank in start["ranks"]]


def _figures(end: Event) -> str:
    if not (quality := end.get("quality")):
        return "its checkpoint is whole"
    kl = "not finite" if quality["kl"] is None else f"{quality['kl']:.4f}"
    return f"its checkpoint is {quality['verdict']}, with a held-out KL of {kl}"


def _ending(run: list[Event]) -> str | None:
    """By the pace of this run, or until that shows, by its plan or its --time."""
    began = datetime.fromisoformat(run[0]["time"])
    plan: Event = next((event for event in run if event["event"] == "plan"), {})
    steps = [event for event in run if event["event"] == "progress"]
    given = run[0]["settings"].get("time")
    if plan and given:
        end = began + timedelta(seconds=parse_duration(given, "--time") - run[0].get("elapsed", 0))
    elif steps and steps[-1]["done"] > steps[0]["done"]:
        first, now = (datetime.fromisoformat(steps[place]["time"]) for place in (0, -1))
        each = (now - first) / (steps[-1]["done"] - steps[0]["done"])
        after = timedelta(seconds=plan.get("seconds_by_stage", {}).get("distillation", 0))
        end = now + each * (steps[-1]["total"] - steps[-1]["done"]) + after
    elif steps and given:
        left = timedelta(seconds=steps[-1]["total"] - steps[-1]["done"])
        end = datetime.fromisoformat(steps[-1]["time"]) + left
    elif plan:
        end = began + timedelta(seconds=plan["seconds"])
    else:
        return None
    return max(end, datetime.now(UTC)).isoformat(timespec="seconds")


def _command(run: list[Event]) -> str | None:
    """Without --restart, which would discard its work."""
    if not run or not run[0].get("command"):
        return None
    words = shlex.join(["distq", *(word for word in run[0]["command"] if word != "--restart")])
    return f"cd {shlex.quote(run[0]['folder'])} && {words}"
