"""The device and the CPU fast path. Importing this package does not import MLX."""

import functools
import os
import platform
import sys

from distq.backend import openblas


@functools.cache
def prepare() -> str | None:
    """Set up the process before MLX loads. Returns a warning if it will be slow."""
    if platform.system() == "Darwin":
        return _prepare_metal()
    if "mlx.core" in sys.modules:
        return _slow("mlx was imported before distq", "Put `from distq import load` first")
    _share_cores()
    try:
        openblas.load()
    except (ImportError, OSError) as error:
        return _slow(str(error), "Run: pip install --force-reinstall scipy-openblas32")
    return None


def _prepare_metal() -> str | None:
    # With a display on, macOS would kill a long command buffer for "Impacting Interactivity".
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
    import mlx.core as mx

    is_virtual = "Paravirtual" in str(mx.device_info().get("device_name"))
    if is_virtual or os.environ.get("DISTQ_DEVICE") == "cpu":
        mx.set_default_device(mx.Device(mx.cpu))
    why = "MLX hangs on a virtual machine's GPU, so this runs on the CPU, many times slower."
    return why if is_virtual else None


def ask_for_exact_products() -> None:
    """For jobs that factorise, or compare two models. Products in 16 bits are not affected.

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
