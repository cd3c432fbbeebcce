"""pytorch_model.bin, as safetensors files that last until the process ends.

PyTorch reads it in a process of its own, and only as tensors, so no code in the file runs.
"""

import functools
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from distq.errors import DistqError

_PROGRAM = """
import sys, zipfile, torch
from safetensors.torch import save_file

file, folder = sys.argv[1:]
tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
shard = {}
for left, (name, tensor) in zip(reversed(range(len(tensors))), tensors.items()):
    shard[name] = tensor.clone(memory_format=torch.contiguous_format)
    if not left or sum(one.nbytes for one in shard.values()) > 2**28:
        save_file(shard, f"{folder}/{left}.safetensors")
        shard = {}
"""


def require_torch(model: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise DistqError(
            f"{model} has its weights only as PyTorch's pickles. To read them, install PyTorch: "
            "pip install torch"
        )


def converted(file: Path) -> list[Path]:
    return sorted(Path(_folder(file, file.stat().st_mtime_ns).name).iterdir())


@functools.cache
def _folder(file: Path, _version: int) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="distq-")
    line = [sys.executable, "-P", "-c", _PROGRAM, str(file), folder.name]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line] or ["it crashed"]
        raise DistqError(
            f"PyTorch cannot read {file} as plain tensors and copy them to TMPDIR: "
            f"{errors[-1].partition('. ')[0]}. Check the file, and the free space there."
        )
    return folder
