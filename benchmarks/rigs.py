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

PINS_CORES = sys.platform == "linux" and shutil.which("taskset") is not None
HAS_NAMESPACES = PINS_CORES and os.geteuid() == 0 and shutil.which("ip") is not None


def alone(rank: int = 0) -> list[str]:
    return ["taskset", "-c", str(_cores()[rank])] if PINS_CORES else []


def ranks(machines: list[Host]) -> list[str]:
    line = Ranks(machines, sys.prefix).line([])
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


def apart(megabits: int, hidden: Path) -> list[str]:
    """Two ranks on a link whose directions share that rate. Only rank 0 sees `hidden`."""
    shape = (
        "ip link set lo up mtu 9000; "
        f"tc qdisc add dev lo root tbf rate {megabits}mbit burst 64kb latency 100ms; "
        'exec "$@"'
    )
    hide = '[ "$OMPI_COMM_WORLD_RANK" = 0 ] || mount -t tmpfs tmpfs "$0"; exec "$@"'
    mpirun, *rest = ranks([Host("localhost", 2)])
    over_tcp = [
        "--mca",
        "pml",
        "ob1",
        "--mca",
        "btl",
        "self,tcp",
        "--mca",
        "btl_tcp_if_include",
        "lo",
    ]
    line = ["unshare", "--net", "sh", "-ec", shape, "sh", mpirun, *over_tcp, *rest]
    return [*line, "unshare", "--mount", "sh", "-ec", hide, str(hidden)]


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))
