"""Ways to start a job for timing. On Linux each rank is held to a core of its own."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from distq.cli.launch.hostfile import Host
from distq.cli.launch.mpirun import Ranks
from tests.cli.launch import hosts

PINS_CORES = sys.platform == "linux" and shutil.which("taskset") is not None
HAS_NAMESPACES = PINS_CORES and os.geteuid() == 0 and shutil.which("ip") is not None


def alone(rank: int = 0) -> list[str]:
    return ["taskset", "-c", str(_cores()[rank])] if PINS_CORES else []


def ranks(machines: list[Host], subnet: str | None = None) -> list[str]:
    line = Ranks(machines, sys.prefix, subnet).line([])
    line = line[: line.index(sys.executable)]
    if not PINS_CORES:
        return line
    cores = " ".join(map(str, _cores()))
    pin = f'cores=({cores}); exec taskset -c "${{cores[OMPI_COMM_WORLD_RANK]}}" "$@"'
    return [*line, "bash", "-c", pin, "bash"]


@contextlib.contextmanager
def second_rank_at_half_speed() -> Iterator[list[str]]:
    """A busy loop takes every other turn on its core."""
    with subprocess.Popen([*alone(1), sys.executable, "-c", "while True: pass"]) as rival:
        try:
            yield ranks([Host("localhost", 2)])
        finally:
            rival.kill()


@contextlib.contextmanager
def gigabit_apart(folder: Path) -> Iterator[list[str]]:
    """Two network namespaces, each of which sends at most 1 Gbit/s."""
    folder.mkdir()
    with hosts.three_hosts(folder) as made:
        limit = ["root", "tbf", "rate", "1gbit", "burst", "256kb", "latency", "50ms"]
        for name in (made.names[1], made.names[2]):
            subprocess.run(["tc", "-n", name, "qdisc", "add", "dev", "quick", *limit], check=True)
        pair = [Host(f"{hosts.QUICK}.{number}", 1) for number in (1, 2)]
        line = ranks(pair, f"{hosts.QUICK}.0/24")
        yield made.on_first(line[0], "-x", "OPENBLAS_NUM_THREADS", *line[1:])


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))
