"""What the machine offers. Import this only after `prepare`."""

import contextlib
import ctypes
import gc
import os
import platform
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import psutil

GROWTH = 35_000_000  # compiled kernels, BLAS's buffers, and what the allocator does not give back

_default_device = mx.default_device  # models are told otherwise while a gradient is taken
_limit: int | None = None
_earlier_peak = _without_buffers = 0


def has_only_a_cpu() -> bool:
    return _default_device() == mx.cpu


def on_cpu() -> bool:
    """For choices between devices. The census replaces this, to make them as for a GPU."""
    return has_only_a_cpu()


def chip() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if on_cpu() and cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return str(mx.device_info().get("device_name") or platform.machine())


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def dtype_named(name: str) -> mx.Dtype:
    dtype: mx.Dtype = getattr(mx, "bool_" if name == "bool" else name)
    return dtype


def memory_per_rank() -> int:
    """The most that this rank may use: its limit, or else its share of what is free."""
    return _limit or free_per_rank()


def free_per_rank() -> int:
    """This rank's share of what other programs leave free, which Metal's own advice ignores."""
    host, ranks = psutil.virtual_memory(), int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1"))
    usable = int(mx.device_info().get("max_recommended_working_set_size", host.total * 0.75))
    return min(usable // ranks, max(host.available, _free_on_macos()) // ranks + resident_bytes())


def _free_on_macos() -> int:
    """With the file cache, which psutil leaves out there, and which a download has just filled."""
    if platform.system() != "Darwin":
        return 0
    names = ("hw.pagesize", "vm.page_free_count", "vm.page_pageable_external_count")
    found = subprocess.run(["sysctl", "-n", *names], capture_output=True, text=True, check=False)
    page, *counts = map(int, found.stdout.split() or ["0"])
    return page * sum(counts)


def largest_array() -> int:
    """In bytes. Metal limits the length of one buffer."""
    return int(mx.device_info().get("max_buffer_length", sys.maxsize))


@contextlib.contextmanager
def limited(memory: int | None) -> Iterator[None]:
    """Hold this process to `memory`, or to what is free now."""
    global _limit
    with contextlib.ExitStack() as undo:
        _limit = limit = memory or free_per_rank()
        undo.callback(mx.set_cache_limit, mx.set_cache_limit(cache_bytes(limit)))
        # MLX queues work, and allocates for it, ahead of the device until it holds this much.
        undo.callback(mx.set_memory_limit, mx.set_memory_limit(max(room() // 2, 1)))
        if wirable := int(mx.device_info().get("max_recommended_working_set_size", 0)):
            # macOS pages out what is not wired.
            undo.callback(mx.set_wired_limit, mx.set_wired_limit(min(limit, wirable)))
        try:
            yield
        finally:
            _limit = None


def room() -> int:
    """Bytes that this rank may still take."""
    limit = memory_per_rank()
    return limit - resident_bytes() - cache_bytes(limit)


def keep_freed_buffers() -> None:
    """The CPU default is so small that each step maps its buffers anew; Metal's is unbounded."""
    mx.set_cache_limit(cache_bytes(memory_per_rank()))


def cache_bytes(memory: int, of_cpu: bool | None = None) -> int:
    return min(memory // 32, 2**29 if (on_cpu() if of_cpu is None else of_cpu) else 2**32)


def give_back_memory() -> None:
    """After much is dropped. A model's modules refer to themselves, and glibc keeps its heap."""
    gc.collect()
    mx.clear_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def resident_bytes() -> int:
    """This process's memory. The system counts some of a GPU's buffers, none, or all."""
    global _without_buffers
    counted = int(psutil.Process().memory_info().rss)
    if has_only_a_cpu():
        return counted
    buffers = mx.get_active_memory()
    _without_buffers = max(_without_buffers, counted - buffers - mx.get_cache_memory())
    return max(counted, _without_buffers + buffers)


def restart_peak() -> None:
    """Let `mx.get_peak_memory` count from now. `peak_bytes` still counts from the start."""
    global _earlier_peak
    _earlier_peak = max(_earlier_peak, mx.get_peak_memory())
    mx.reset_peak_memory()


def peak_bytes() -> int:
    """The most that this process has held."""
    if sys.platform == "linux":  # its getrusage also counts the parent's peak before exec
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return max(
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, mx.get_peak_memory(), _earlier_peak
    )
