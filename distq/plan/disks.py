"""The disk space that a job needs on each volume, and the refusal of one that lacks it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from distq.errors import DistqError
from distq.events import Info, amount
from distq.plan.machines import Volume
from distq.sources.folder import ModelFolder
from distq.sources.hub import hub_cache

Use = tuple[Volume, int]  # bytes


@dataclass(frozen=True)
class DiskPlan:
    host: str
    path: str
    needed_bytes: int
    free_bytes: int | None  # None on a machine that is not here


def in_journal(folder: Path, size: int) -> Use:
    """What a journal of this size has yet to write."""
    done = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    return Volume.of(folder), size - done


def to_download(model: ModelFolder) -> Use:
    return Volume.of(hub_cache()), model.bytes_to_download()


def by_volume(uses: Iterable[Use]) -> list[DiskPlan]:
    volumes = defaultdict[tuple[str, int], list[Use]](list)
    for volume, size in uses:
        if size > 0:
            volumes[volume.host, volume.device].append((volume, size))
    return [
        DiskPlan(first.host, first.path, sum(size for _, size in own), first.free_bytes)
        for own in volumes.values()
        for first, _ in own[:1]
    ]


def require_space(disks: list[DiskPlan]) -> None:
    for disk in disks:
        if disk.free_bytes is not None and disk.needed_bytes > disk.free_bytes:
            raise DistqError(
                f"This job needs {amount(disk.needed_bytes)} at {disk.path} on {disk.host}, "
                f"where {amount(disk.free_bytes)} is free. Free some space, or move "
                "--mlx-path, --work-dir or HF_HOME to another volume."
            )


def in_words(disks: list[DiskPlan]) -> Iterator[Info]:
    for disk in disks:
        where, free = f" at {disk.path}", f", of {amount(disk.free_bytes or 0)} free"
        where, free = ("", "") if disk.free_bytes is None else (where, free)
        yield Info(f"Disk: {amount(disk.needed_bytes)}{where} on {disk.host}{free}.")
