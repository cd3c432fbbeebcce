"""The device and the CPU fast path. Importing this package does not import MLX."""

import functools
import os
import sys

from distq.backend import openblas


@functools.cache
def prepare() -> str | None:
    """Set up the process before MLX loads. Returns a warning if it will be slow."""
    if sys.platform != "linux":
        return None
    if "mlx.core" in sys.modules:
        return _slow("mlx was imported before distq", "Put `from distq import load` first")
    _share_cores()
    try:
        openblas.load()
    except (ImportError, OSError) as error:
        return _slow(str(error), "Run: pip install --force-reinstall scipy-openblas32")
    return None


def ask_for_exact_products() -> None:
    """For jobs that factorise, or compare two models. It turns off the matrix units of M5 chips.

    MLX reads this once, at its first product, so it cannot be had for some products alone.
    """
    os.environ.setdefault("MLX_ENABLE_TF32", "0")


def _slow(cause: str, remedy: str) -> str:
    return f"The CPU fast path is off, so this will be many times slower: {cause}. {remedy}."


def _share_cores() -> None:
    """Ranks on one host would otherwise each start a thread per core."""
    ranks_here = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1"))
    share = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // ranks_here)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(max(1, share)))
