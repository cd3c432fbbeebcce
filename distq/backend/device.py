"""What the machine offers. Import this only after `prepare`."""

import os
import resource
import sys
from pathlib import Path

import mlx.core as mx
import psutil


def on_cpu() -> bool:
    return mx.default_device() == mx.cpu


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def dtype_named(name: str) -> mx.Dtype:
    dtype: mx.Dtype = getattr(mx, "bool_" if name == "bool" else name)
    return dtype


def memory_per_rank() -> int:
    """Bytes of this host's memory that fall to one rank."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    usable = int(mx.device_info().get("max_recommended_working_set_size", installed * 0.75))
    return usable // int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1"))


def keep_freed_buffers(memory: int | None = None) -> None:
    """The CPU default is so small that each step maps its buffers anew; Metal's is unbounded."""
    mx.set_cache_limit(cache_bytes(memory or memory_per_rank()))


def cache_bytes(memory: int) -> int:
    return min(memory // 16, 2**27 if on_cpu() else 2**32)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_bytes() -> int:
    """The most that this process has held. Metal's buffers may not count as resident."""
    if sys.platform == "linux":  # its getrusage also counts the parent's peak before exec
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, mx.get_peak_memory())
