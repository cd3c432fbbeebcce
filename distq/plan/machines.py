"""What each rank has to offer, measured as the job starts."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distq.backend import device, speed
from distq.backend.speed import TYPICAL_MAC, Speed
from distq.cluster import Cluster
from distq.cluster.collectives import Link
from distq.errors import DistqError
from distq.events import amount
from distq.plan.macs import working_set
from distq.settings.fleet import CHIPS, LINKS, Fleet, parse_fleet
from distq.settings.job import JobSettings

_SECONDS_ALONE, _SECONDS_TOGETHER = 0.3, 0.6  # shares rest on it, a lone estimate does not
_SUSTAINED, _RESIDENT = 0.7, 400_000_000


@dataclass(frozen=True)
class Volume:
    """path: the nearest folder that exists."""

    host: str
    device: int
    path: str
    free_bytes: int | None

    @staticmethod
    def of(path: Path) -> "Volume":
        there = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
        free = shutil.disk_usage(there).free
        return Volume(socket.gethostname(), there.stat().st_dev, str(there), free)


@dataclass(frozen=True)
class Machine:
    """memory: the most that the rank may use. resident: what it uses before any work.

    assumed: its rates in words, if it is not here to be measured.
    """

    memory: int
    resident: int
    speed: Speed
    spills_to: Volume
    link: Link | None
    largest_array: int
    has_source: bool
    assumed: tuple[str, ...] = ()


def measure(settings: JobSettings, cluster: Cluster, has_source: bool = True) -> list[Machine]:
    if settings.plan_for:
        return list(_assumed(settings, parse_fleet(settings.plan_for)))
    folder = Path(settings.work_dir or tempfile.gettempdir()).expanduser().absolute()
    for rank, usable in enumerate(cluster.all_gather(_can_write(folder))):
        if not usable:
            raise DistqError(
                f"{cluster.name_of(rank)} cannot write in {settings.work_dir or 'TMPDIR'}. "
                "Give --work-dir a folder that exists on every host."
            )
    rates = _sustained(settings, cluster)
    kind = device.chip(), os.cpu_count(), os.environ.get("OPENBLAS_NUM_THREADS")
    # Like machines are equally quick, whatever a brief trial finds.
    alike = [speed for theirs, speed in cluster.all_gather((kind, rates)) if theirs == kind]
    mine = Machine(
        memory=device.memory_per_rank(),
        resident=device.resident_bytes(),
        speed=max(alike, key=lambda speed: speed.matmul),
        spills_to=Volume.of(folder),
        link=cluster.measure_link(),
        largest_array=device.largest_array(),
        has_source=has_source,
    )
    return cluster.all_gather(mine)


def _sustained(settings: JobSettings, cluster: Cluster) -> Speed:
    """The rates that a job keeps up: lower than a trial's, whose arrays stay in the cache."""
    if settings.time is None:
        best = speed.measure(_SECONDS_ALONE if cluster.size == 1 else _SECONDS_TOGETHER)
        matmul = _SUSTAINED * best.matmul
    else:  # the text rests on it, so the trial is longer, and too large for a CPU's cache
        best = speed.measure(2, cpu_width=1024)
        matmul = (0.9 if best.on_cpu else _SUSTAINED) * best.matmul
    return replace(best, matmul=matmul, elementwise=_SUSTAINED * best.elementwise)


def _assumed(settings: JobSettings, fleet: Fleet) -> Iterator[Machine]:
    """Idle Macs, of which only the first has the source."""
    link = Link(*LINKS[fleet.link]) if fleet.link else None
    for rank, (name, memory) in enumerate(fleet.macs):
        matmul, traffic = _SUSTAINED * CHIPS[name].teraflop, CHIPS[name].gigabytes
        words = [
            f"an {name} multiplies at {matmul:.1f} TFLOP/s, and its memory moves {traffic:g} GB/s"
        ]
        words += [f"{fleet.link} carries {amount(link.bytes_per_second)}/s"] if link else []
        yield Machine(
            memory=settings.memory_of(rank, len(fleet.macs)) or working_set(memory),
            resident=_RESIDENT,
            speed=replace(TYPICAL_MAC, matmul=matmul * 1e12, elementwise=traffic * 1e9 / 8),
            spills_to=Volume(f"{name} ({memory // 2**30} GB)", rank, "", None),
            link=link if rank else None,
            largest_array=memory // 2,
            has_source=rank == 0,
            assumed=tuple(words),
        )


def slowest_link(machines: Sequence[Machine]) -> Link | None:
    links = [machine.link for machine in machines if machine.link is not None]
    return min(links, key=lambda link: link.bytes_per_second, default=None)


def _can_write(folder: Path) -> bool:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
