"""Project large jobs onto Macs with the cost model behind `--dry-run`. Nothing here is measured."""

import argparse
from dataclasses import replace

from distq import backend

backend.prepare()

from benchmarks import runs  # noqa: E402
from distq.backend.speed import TYPICAL_MAC, Speed  # noqa: E402
from distq.cluster.collectives import Link  # noqa: E402
from distq.plan import layouts, memory, sharing  # noqa: E402
from distq.plan.planning import Plan  # noqa: E402
from distq.settings import QuantizeSettings  # noqa: E402
from tests.shapes import planned  # noqa: E402

MODELS = ("Llama-3-8B", "Qwen3-30B-A3B", "Llama-3-70B")
LINKS = {"Ethernet": Link(0.11e9, 200e-6), "Thunderbolt": Link(2e9, 100e-6)}
MACS = (2, 4, 8)


def minutes(plan: Plan, speed: Speed, macs: int, link: Link | None, copies: bool) -> str:
    """As `--parallel auto` would share the job. copies: every Mac has the source."""
    first = replace(plan.machines[0], speed=speed)
    machines = [first, *[replace(first, link=link, has_source=copies)] * (macs - 1)]
    chosen = sharing.choose(plan.work, machines, QuantizeSettings(model="any"))
    return f"{sum(layouts.seconds(plan.work, machines, chosen.layout).values()) / 60:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.projection", description=__doc__)
    parser.add_argument("--tflops", type=float, default=10, help="of float32 matmul on one Mac")
    parser.add_argument("--bandwidth", type=float, default=400, help="of its memory, in GB/s")
    parser.add_argument("--copies", action="store_true", help="every Mac has the source on disk")
    options = parser.parse_args()
    rates = {"matmul": options.tflops * 1e12, "elementwise": options.bandwidth * 1e9 / 8}
    speed, rows = replace(TYPICAL_MAC, **rates), []
    for name in MODELS:
        for preset in ("fast", "balanced"):
            plan = planned(name, 128 * 10**9, preset=preset)
            rigs = [(1, None), *((macs, link) for link in LINKS.values() for macs in MACS)]
            times = [minutes(plan, speed, macs, link, options.copies) for macs, link in rigs]
            rows.append([name, preset, f"{memory.needs(plan.work).least / 1e9:.0f}", *times])
    links = [f"{macs} on {link}" for link in LINKS for macs in MACS]
    print(runs.table(["model", "preset", "least GB", "1 Mac", *links], rows))


if __name__ == "__main__":
    main()
