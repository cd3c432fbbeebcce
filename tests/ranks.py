"""Run Python under the real mpirun."""

import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

from distq.cli.launch.mpirun import find_mpirun
from distq.cluster import guard

ROOT = Path(__file__).parent.parent


def line(ranks, *arguments):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]
    return [find_mpirun(), *options, sys.executable, *map(str, arguments)]


def run(ranks, *arguments, **options):
    return subprocess.run(
        line(ranks, *arguments),
        capture_output=True,
        text=True,
        timeout=300,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        **options,
    )


def distq(ranks, *arguments, **options):
    return run(ranks, "-m", "distq", *arguments, **options)


def survivors(marker, patience=5):
    """Processes with `marker` on their command line, and guards, that outlive a short wait."""

    def alive():
        return [
            line
            for process in psutil.process_iter(["cmdline", "ppid"])
            if str(marker) in (line := " ".join(process.info["cmdline"] or []))
            or (guard.__file__ in line and process.info["ppid"] == 1)
        ]

    deadline = time.monotonic() + patience
    while alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive()


def seconds_since_fault(stderr):
    return time.time() - float(re.search(r"fault at (\S+)", stderr)[1])
