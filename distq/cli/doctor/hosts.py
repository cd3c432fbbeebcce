"""Examine each host and each link to rank 0, and say what to do about anything wrong."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from distq import backend
from distq.backend import device, speed
from distq.cluster import Cluster
from distq.cluster.collectives import Link
from distq.cluster.members import version_conflict

_LEAST_MEMORY, _LEAST_DISK = 2e9, 5e9
_LEAST_GFLOPS = 10
_WIRED_BYTES_PER_SECOND, _WIRED_SECONDS = 80e6, 2e-3  # gigabit Ethernet clears both; Wi-Fi seldom
_MATMUL_SECONDS = 0.3


@dataclass(frozen=True)
class HostReport:
    """memory_bytes: this rank's share. link: to rank 0, which itself has none."""

    rank: int
    host: str
    chip: str
    memory_bytes: int
    free_disk_bytes: int
    versions: dict[str, str]
    fast_path: bool
    matmul_gflops: float
    link: Link | None
    problems: list[str]


def examine(cluster: Cluster) -> list[HostReport]:
    link = cluster.measure_link()
    memory, disk = device.memory_per_rank(), shutil.disk_usage(Path.cwd()).free
    slow, gflops = backend.prepare(), speed.measure(_MATMUL_SECONDS).matmul / 1e9
    problems = [version_conflict(cluster.members, cluster.rank), slow]
    if memory < _LEAST_MEMORY:
        problems.append("There is too little memory for a rank. Run fewer ranks on this host.")
    if disk < _LEAST_DISK and cluster.rank == 0:
        problems.append("This disk is nearly full. Free space, or put --mlx-path on another.")
    if gflops < _LEAST_GFLOPS and not slow:
        problems.append("Matmul is very slow. Stop other work here, or leave this host out.")
    if link and (link.bytes_per_second < _WIRED_BYTES_PER_SECOND or link.seconds > _WIRED_SECONDS):
        problems.append(
            "The link to rank 0 is as slow as Wi-Fi. Connect a cable, and start with "
            "distq launch, which picks the fastest network."
        )
    member = cluster.members[cluster.rank]
    return cluster.all_gather(
        HostReport(
            rank=cluster.rank,
            host=member.host,
            chip=device.chip(),
            memory_bytes=memory,
            free_disk_bytes=disk,
            versions=member.versions,
            fast_path=slow is None,
            matmul_gflops=gflops,
            link=link,
            problems=[problem for problem in problems if problem],
        )
    )
