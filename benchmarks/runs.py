"""Run one `distq quantize` job, and read from its log what it planned and what it took."""

import json
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distq.checkpoint import places

DISTQ = (sys.executable, "-m", "distq")


@dataclass(frozen=True)
class Run:
    """The log's `plan`, `usage` and `end` records."""

    plan: dict[str, Any]
    usage: dict[str, Any]
    end: dict[str, Any]

    @property
    def seconds(self) -> float:
        return sum(self.usage["seconds"].values())

    @property
    def peak_bytes(self) -> int:
        return max(self.usage["peak_bytes"])

    def against_the_plan(self) -> list[str]:
        """Planned over measured: size, peak memory and time."""
        planned_peak = max(rank["peak_bytes"] for rank in self.plan["ranks"])
        ratios = (
            self.plan["size_bytes"] / self.end["size_bytes"],
            planned_peak / self.peak_bytes,
            self.plan["seconds"] / self.seconds,
        )
        return [f"{ratio:.2f}" for ratio in ratios]


def quantize(launcher: Sequence[str], output: Path, flags: Sequence[Any]) -> Run:
    """launcher: what comes before the command, such as an mpirun line."""
    log = places.log_file(output)
    log.unlink(missing_ok=True)
    execute([*launcher, *DISTQ, "quantize", "--mlx-path", output, "--restart", *flags])
    shutil.rmtree(output)
    records = {record["event"]: record for record in map(json.loads, log.read_text().splitlines())}
    return Run(records["plan"], records["usage"], records["end"])


def execute(line: Sequence[Any]) -> str:
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, env=environment)
    if done.returncode not in (0, 3):  # a ruined model is a result too
        sys.exit(f"{done.stderr}Failed with status {done.returncode}: {' '.join(done.args)}")
    return done.stdout


def cpu_seconds() -> float:
    """Of all child processes that have ended."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
