"""Project large jobs onto Macs with the cost model behind `--dry-run`. Nothing here is measured."""

import argparse
from pathlib import Path

from distq import backend

backend.prepare()

from benchmarks import models, runs  # noqa: E402
from distq.backend.speed import Speed  # noqa: E402
from distq.cluster import Cluster  # noqa: E402
from distq.cluster.collectives import Link  # noqa: E402
from distq.plan import memory, sharing  # noqa: E402
from distq.plan.precisions import choose_precisions  # noqa: E402
from distq.plan.work import Work, describe  # noqa: E402
from distq.settings import QuantizeSettings  # noqa: E402
from distq.sources.folder import ModelFolder  # noqa: E402
from distq.tracing.model import TracedModel  # noqa: E402

SHAPES = {"8B": (32, 4096, 14336), "70B": (80, 8192, 28672)}  # Llama 3's
LINKS = {"Ethernet": Link(0.11e9, 200e-6), "Thunderbolt": Link(2e9, 100e-6)}
MACS = (2, 4, 8)


def work_for(shape: tuple[int, int, int], preset: str) -> Work:
    folder = ModelFolder("any", None, Path(), models.llama_config(*shape, 128256, "bfloat16"))
    network, settings = (
        TracedModel(folder, False, Cluster()).network,
        QuantizeSettings(model="any", preset=preset),
    )
    precisions = choose_precisions(network, settings, folder)
    return describe(network, precisions, settings, settings.default_sequence_length, 2)


def hours(work: Work, speed: Speed, macs: int, link: Link | None) -> str:
    """In the quicker mode, as `--parallel auto` would choose."""
    seconds = min(sum(sharing.seconds(work, [speed] * macs, link, n).values()) for n in (1, macs))
    return f"{seconds / 3600:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.projection", description=__doc__)
    parser.add_argument("--tflops", type=float, default=10, help="of float32 matmul on one Mac")
    parser.add_argument("--bandwidth", type=float, default=400, help="of its memory, in GB/s")
    options = parser.parse_args()
    speed = Speed(options.tflops * 1e12, options.bandwidth * 1e9 / 8, 5e9)
    rows = []
    for name, shape in SHAPES.items():
        for preset in ("fast", "balanced"):
            work = work_for(shape, preset)
            times = [hours(work, speed, macs, link) for link in LINKS.values() for macs in MACS]
            least = f"{memory.needs(work).least / 1e9:.0f}"
            rows.append([name, preset, least, hours(work, speed, 1, None), *times])
    links = [f"{macs} on {link}" for link in LINKS for macs in MACS]
    print(runs.table(["model", "preset", "least GB", "1 Mac", *links], rows))


if __name__ == "__main__":
    main()
