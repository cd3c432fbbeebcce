"""Which folders may be written to, and how a finished model takes its place."""

import ctypes
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from distq.errors import DistqError

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


def check_clear_of(output: Path, protected: Mapping[str, Path]) -> None:
    """Refuse an output that is, holds or lies inside something that the job reads."""
    for role, path in protected.items():
        # A folder's files may be links too, as they are in the hub's cache.
        members = list(path.iterdir()) if path.is_dir() else []
        if (
            _within(output, path)
            or any(_within(member, output) for member in [path, *members])
            or _within(path.absolute().parent, output)
        ):
            raise DistqError(
                f"The output {output} overlaps {role}, {path}. Choose another --mlx-path."
            )


def check_replaceable(output: Path, overwrite: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise DistqError(f"The output {output} is a file. Choose another --mlx-path.")
    if _within(Path.cwd(), output):
        raise DistqError(
            f"The output {output} is or holds the current folder. Choose another --mlx-path."
        )
    if not any(output.iterdir()):
        return
    if not ((output / "config.json").is_file() and any(output.glob("*.safetensors"))):
        raise DistqError(
            f"The output {output} is not empty and holds no model, so not even --overwrite "
            "replaces it. Choose another --mlx-path."
        )
    if not overwrite:
        raise DistqError(
            f"The output {output} already holds a model. "
            "Pass --overwrite, or choose another --mlx-path."
        )


def move_into_place(finished: Path, output: Path) -> None:
    """After this `output` is the new model; at no moment is it part of one."""
    if not output.exists() or not any(output.iterdir()):
        finished.replace(output)
    elif _swap(finished, output):
        shutil.rmtree(finished)
    else:
        old = output.rename(finished.with_name("replaced"))
        finished.rename(output)
        shutil.rmtree(old)


def _swap(first: Path, second: Path) -> bool:
    """Exchange two folders in one step, if the file system can."""
    libc, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return bool(libc.renamex_np(one, other, _SWAP) == 0)
    else:
        return bool(libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _SWAP) == 0)


def _within(path: Path, folder: Path) -> bool:
    """Compares files, not only names: macOS ignores letter case."""
    path, folder = path.resolve(), folder.resolve()
    if not folder.exists():
        return path.is_relative_to(folder)
    return any(step.exists() and step.samefile(folder) for step in (path, *path.parents))
