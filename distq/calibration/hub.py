"""Datasets on the hub, streamed through the `datasets` library."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from distq.calibration import records
from distq.calibration.locating import HUB_PREFIX
from distq.calibration.records import Record
from distq.errors import DistqError
from distq.events import Listener, Notice
from distq.settings.data import Source
from distq.sources.hub import reason_of

_PATIENCE_SECONDS = 5
_ROOMS_STREAMED = 2  # so that the sample is a choice among the rows
_PLACES = 16  # that share what is streamed, in a dataset with so many files or row groups


class Unreachable(DistqError):
    def __init__(self, dataset: str, reason: str) -> None:
        super().__init__(
            f"The dataset {dataset} cannot be reached: {reason}. "
            "Pass --data self, or --data with a file."
        )


def library() -> Any:
    import datasets  # slow to import, and most jobs never need it

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    return datasets


def obstacle(dataset: str, revision: str | None = None) -> str | None:
    """Why the hub does not give a dataset, within seconds. `datasets` would retry for minutes."""
    found: list[str | None] = []

    def ask() -> None:
        try:
            huggingface_hub.dataset_info(dataset, revision=revision, timeout=_PATIENCE_SECONDS)
            found.append(None)
        except huggingface_hub.errors.RepositoryNotFoundError:
            found.append("no file or public dataset has that name (for a private one, log in)")
        except Exception as error:  # any other failure means the same here
            found.append(reason_of(error))

    # In a thread, because a name lookup obeys no time-out.
    asker = threading.Thread(target=ask, daemon=True)
    asker.start()
    asker.join(_PATIENCE_SECONDS)
    return found[0] if found else f"no answer in {_PATIENCE_SECONDS} seconds"


class Dataset:
    """One split. Without `split=`, the first of `splits` that the dataset has, or its only one."""

    def __init__(self, source: Source, splits: tuple[str, ...], field: str | None) -> None:
        self._path = path = os.path.expanduser(source.name.removeprefix(HUB_PREFIX))
        if not os.path.isdir(path) and (reason := obstacle(path, source.revision)):
            raise Unreachable(path, reason)
        with self._failures():
            found = library().load_dataset(
                path, source.config, revision=source.revision, streaming=True
            )
        wanted = [source.split] if source.split else [*splits, *(found if len(found) == 1 else ())]
        split = next((name for name in wanted if name in found), None)
        if split is None:
            raise DistqError(
                f"The dataset {path} has no split {wanted[0]}. "
                f"Add ,split= with one of: {', '.join(found)}."
            )
        shown = Path(path).resolve().name if os.path.isdir(path) else path
        self.name = f"{shown} ({', '.join(filter(None, [source.config, split]))})"
        self._rows = found[split]
        names = self._rows.column_names
        self._columns = names and records.needed(names, field, self.name)
        self._streamed = 0
        self._stopped_early = False

    def records(self, room: int, seed: int, report: Listener) -> Iterator[Record]:
        """All of a small dataset. Of a large one, rows of files and row groups taken at random."""
        random = np.random.default_rng(seed)
        allowed = _ROOMS_STREAMED * room
        with self._failures():
            for file, share, places in self._parts(self._rows, allowed, _PLACES, random):
                for group, part, _ in self._parts(file.reshard(), share, places, random):
                    yield from self._read(group, part)
        if self._stopped_early:
            report(
                Notice(
                    f"{self.name} is too large to stream whole. Its sample comes from "
                    f"{self._streamed:,} characters, at the start of files or Parquet row groups "
                    "taken at random."
                )
            )

    def _parts(
        self, rows: Any, allowed: int, places: int, random: np.random.Generator
    ) -> Iterator[tuple[Any, int, int]]:
        """Shards until `allowed` characters are read, each with its share of those and `places`."""
        count, end = rows.num_shards, self._streamed + allowed
        for done, index in enumerate(random.permutation(count).tolist()):
            if self._streamed >= end:
                self._stopped_early = True
                return
            sharers = max(1, min(count, places) - done)
            share = (end - self._streamed) // sharers
            yield rows.shard(count, index), share, max(1, places // count)

    def _read(self, rows: Any, allowed: int) -> Iterator[Record]:
        end = self._streamed + allowed
        if self._columns:  # so that pictures and sound are not decoded
            rows = rows.select_columns(self._columns)
        for number, row in enumerate(rows, 1):
            if self._streamed >= end:
                self._stopped_early = True
                return
            record = records.row(f"{self.name}, a shard's row", number, row)
            self._streamed += record.size
            yield record

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except DistqError:
            raise
        except Exception as error:  # datasets passes on what each of its readers raises
            reason = " ".join(str(error).partition("Example of usage")[0].split())[:400]
            raise DistqError(
                f"The dataset {self._path} cannot be read: {reason.rstrip('.') or repr(error)}. "
                "Check its name and ,config=NAME; or pass --data self, or --data with a file."
            ) from error
