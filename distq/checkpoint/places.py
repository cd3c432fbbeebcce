"""The names of what a job keeps beside its output. Inside it, loaders would read them."""

import os
from pathlib import Path


def work_folder(output: Path) -> Path:
    """Beside a mount point is another disk, so there it lies inside until the job ends."""
    beside = output.parent / f".{output.name}.distq-work"
    return output / ".distq-work" if os.path.ismount(output) and not beside.exists() else beside


def log_file(output: Path) -> Path:
    return output.parent / f"{output.name}.distq.jsonl"


def transcript_file(output: Path) -> Path:
    return output.parent / f"{output.name}.distq.txt"
