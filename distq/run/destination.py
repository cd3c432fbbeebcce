"""Which folders may be written to, and how a finished model takes its place."""

import contextlib
import ctypes
import errno
import fcntl
import fnmatch
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from distq.checkpoint.places import OF_A_MODEL
from distq.errors import DistqError

_INCOMPLETE = ".distq-incomplete"  # stands in the output while its files are replaced one by one
_LEFT_BY_SYSTEMS = ("lost+found", "Thumbs.db", "desktop.ini", "System Volume Information")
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
    if (output / _INCOMPLETE).exists() or all(map(_is_incidental, output.iterdir())):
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
    """Replace the model's own files, and no others. A loader never finds part of a model."""
    if not output.exists():
        finished.rename(output)
        return
    new = list(finished.iterdir())
    old = [entry for entry in output.iterdir() if _is_replaced(entry, finished)]
    if not os.path.ismount(output) and _adopts(finished, output, old) and _swap(finished, output):
        return
    # Without config.json no loader takes the folder for a model, so that goes first and comes last.
    (output / _INCOMPLETE).touch()
    flush(output)
    for entry in sorted(old, key=lambda entry: entry.name != "config.json"):
        if entry.name != _INCOMPLETE:
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    for entry in sorted(new, key=lambda entry: entry.name == "config.json"):
        flush(output)
        _move(entry, output / entry.name)
    flush(output)
    (output / _INCOMPLETE).unlink()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":
            # macOS's fsync stops at the drive's cache. Network volumes offer nothing more.
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def _is_incidental(entry: Path) -> bool:
    return entry.name.startswith(".") or entry.name in _LEFT_BY_SYSTEMS


def _is_replaced(entry: Path, finished: Path) -> bool:
    named = any(fnmatch.fnmatchcase(entry.name, name) for name in (*OF_A_MODEL, _INCOMPLETE))
    return named or (finished / entry.name).exists()


def _adopts(finished: Path, output: Path, replaced: list[Path]) -> bool:
    """Link the user's files into the new folder, so that they are in both. Not every disk can."""

    def skipped(folder: str, _: list[str]) -> list[str]:
        if any(os.path.ismount(inner) for inner in Path(folder).iterdir()):
            raise OSError(errno.EXDEV, "another disk is mounted inside")
        return [entry.name for entry in replaced if entry.parent == Path(folder)]

    try:
        shutil.copytree(output, finished, True, skipped, os.link, dirs_exist_ok=True)
    except OSError:
        return False
    return True


def _move(file: Path, target: Path) -> None:
    """Through a hidden name, since across disks it is a copy."""
    arriving = target.with_name(".distq-arriving")
    shutil.rmtree(arriving, ignore_errors=True)
    arriving.unlink(missing_ok=True)
    shutil.move(file, arriving)
    flush(arriving)
    arriving.rename(target)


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
