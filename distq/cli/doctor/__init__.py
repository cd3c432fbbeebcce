"""Check this machine, or under mpirun every host and link, and say how to fix what is wrong."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from distq.cli.flags import add_json, add_timeout
from distq.events import amount

if TYPE_CHECKING:
    from distq.cli.display import Display
    from distq.cluster import Cluster


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(read_settings=lambda _: None)
    add_timeout(parser)
    add_json(parser)


def run(settings: None, cluster: "Cluster", display: "Display") -> int:
    from distq.cli.doctor.hosts import examine

    hosts = examine(cluster)
    for host in hosts:
        rows = {
            f"Rank {host.rank}": host.host,
            "Chip": host.chip,
            "Memory": f"{amount(host.memory_bytes)} for this rank",
            "Disk": f"{amount(host.free_disk_bytes)} free",
            "Versions": ", ".join(f"{name} {version}" for name, version in host.versions.items()),
            "Matmul": f"{host.matmul_gflops:.0f} GFLOP/s in float32, fast path "
            + ("on" if host.fast_path else "off"),
        }
        if host.link is not None:
            rate, latency = amount(host.link.bytes_per_second), host.link.seconds * 1e3
            rows["Link to rank 0"] = f"{rate}/s, {latency:.3f} ms one way"
        verdict = "\n".join(host.problems) or "All checks passed."
        for name, value in rows.items():
            display.row(name, value)
        display.row("Verdict", verdict + "\n", "bold red" if host.problems else "bold green")
    display.document({"hosts": [dataclasses.asdict(host) for host in hosts]})
    return int(any(host.problems for host in hosts))
