"""Check this machine, or under mpirun every host and link, and say how to fix what is wrong."""

import argparse
import dataclasses
import platform
from typing import TYPE_CHECKING, Any

from distq.cli.flags import add_json, add_timeout
from distq.events import amount

if TYPE_CHECKING:
    from distq.cli.display import Display
    from distq.cluster import Cluster

_OUTCOMES = {True: ("Passed", "green"), False: ("FAILED", "red"), None: ("Skipped", "yellow")}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(read_settings=lambda options: options.self_test)
    about = "also quantize two tiny models with every stage and back end, in about a minute"
    parser.add_argument("--self-test", action="store_true", help=about)
    add_timeout(parser)
    add_json(parser)


def run(tests_itself: bool, cluster: "Cluster", display: "Display") -> int:
    from distq.cli.doctor.hosts import examine
    from distq.cluster.members import require_same_versions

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
    document = {"hosts": [dataclasses.asdict(host) for host in hosts]}
    if tests_itself:
        require_same_versions(cluster.members)
        document["self_test"] = _self_test(cluster, display)
    display.document(document)
    failed = any(check["passed"] is False for check in document.get("self_test", ()))
    return int(failed or any(host.problems for host in hosts))


def _self_test(cluster: "Cluster", display: "Display") -> list[dict[str, Any]]:
    from distq.cli.doctor import self_test

    checks = []
    display.row("Self-test", f"{platform.platform()}. For a bug report, paste all of this.")
    for check in self_test.run(cluster):
        word, colour = _OUTCOMES[check.passed]
        display.row(word, f"{check.name} ({check.seconds:.0f} s). {check.detail}", colour)
        checks.append(dataclasses.asdict(check))
    return checks
