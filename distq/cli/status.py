"""Say whether a job is running, how far it is, and how to carry on."""

import argparse
import json
from dataclasses import asdict
from datetime import UTC, datetime

from distq.cli.flags import add_json
from distq.evaluate import wording
from distq.run import status


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUT", help="the job's --mlx-path")
    add_json(parser)


def show(options: argparse.Namespace) -> int:
    found = status.of(options.output)
    if options.json:
        print(json.dumps({"format_version": 1, "jobs": list(map(asdict, found))}, indent=2))
    else:
        print("\n\n".join(map(_in_words, found)))
    return 0


def _in_words(job: status.Status) -> str:
    rows = {"Checkpoint": job.checkpoint, "State": f"{job.state}: {job.progress}"}
    if ranks := len(job.hosts):
        hosts = ", ".join(dict.fromkeys(job.hosts))
        rows["Hosts"] = f"{hosts} ({ranks} rank{'s' * (ranks > 1)})"
    if job.ends:
        ends = datetime.fromisoformat(job.ends)
        left = wording.duration(max((ends - datetime.now(UTC)).total_seconds(), 0))
        rows["Ends"] = f"at about {ends.astimezone():%H:%M on %a %d %b}, in {left}"
    if job.cause:
        rows["Cause"] = job.cause
    if job.state == "stopped":
        rows["To carry on"] = job.command or "repeat the call that began it"
        rows |= {"": "It carries on alone, or under mpirun with any ranks."} if ranks > 1 else {}
    return "\n".join(f"{name:<17}{wording.one_line(value)}" for name, value in rows.items())
