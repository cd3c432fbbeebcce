"""The folder beside the output, where finished parts wait and the model is put together."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from distq.checkpoint import places
from distq.errors import DistqError
from distq.run import destination
from distq.run.destination import flush


class Workspace:
    """Rank 0's working files."""

    def __init__(self, output: Path, folder: Path | None = None) -> None:
        self.output = output
        self.folder = folder or places.work_folder(output)
        self._lock: int | None = None

    def make_folders(self) -> None:
        with self.writing():
            (self.folder / "partial").mkdir(parents=True, exist_ok=True)

    def open(self) -> None:
        """Claim the output. The lock dies with this process."""
        self.make_folders()
        with self.writing():
            lock = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                raise DistqError(
                    f"Another distq job is writing {self.output}. "
                    "Wait for it, or choose another --mlx-path."
                ) from None
            self._lock = lock

    def close(self) -> None:
        """Release the output. The folder stays only if it holds work to resume."""
        if self._lock is not None:
            if not self.holds_work():
                shutil.rmtree(self.folder, ignore_errors=True)
            os.close(self._lock)
            self._lock = None

    def holds_work(self) -> bool:
        return any(self.folder.glob("*.safetensors"))

    def finished_blocks(self) -> int:
        return len(list(self.folder.glob("block-*.safetensors")))

    def clear(self) -> None:
        with self.writing():
            for file in self.folder.glob("*.safetensors"):
                file.unlink()

    @contextlib.contextmanager
    def publishing(self, overwrite: bool) -> Iterator[Path]:
        """A new folder to fill, which then takes the output's name."""
        staged = self.folder / "model"
        with self.writing():
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir()
            yield staged
            for file in [*staged.iterdir(), staged]:
                flush(file)
            # Hours have passed since the first check.
            destination.check_replaceable(self.output, overwrite)
            destination.move_into_place(staged, self.output)
            flush(self.output.parent)
            shutil.rmtree(staged, ignore_errors=True)  # the old model, after a swap
        self.clear()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DistqError(
                f"Cannot write in {self.folder.parent}: {error.strerror or error}. "
                "Check its free space and permissions; the same command then carries on."
            ) from error
