"""Finished steps of a job on disk, so that the same command can carry on after a crash.

`journal.json` says which job this is. Each step is one safetensors file, whose metadata holds
its facts, its checksum, and a digest of the job and of the steps that it was built on.
"""

import functools
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from distq.backend.device import dtype_name
from distq.checkpoint import writer
from distq.cluster.wire import octets
from distq.errors import DistqError
from distq.methods.weights import Weights
from distq.run.destination import flush
from distq.run.fingerprint import Fingerprint, digest, upgraded
from distq.run.workspace import Workspace

FORMAT_VERSION = 2
_HEADER = "journal.json"


@dataclass(frozen=True)
class Entry:
    """The result of one step. facts: whatever is not an array, as JSON values."""

    arrays: Weights = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def checksum(self) -> str:
        return checksum([self.arrays], json.dumps(self.facts, sort_keys=True))


def checksum(groups: Iterable[Weights], text: str = "") -> str:
    found = hashlib.sha256(text.encode())
    for name, array in (item for arrays in groups for item in sorted(arrays.items())):
        found.update(f"{name} {array.shape} {dtype_name(array.dtype)}".encode())
        found.update(octets(array).data)
    return found.hexdigest()


class Damaged(Exception):
    """An entry is on disk, but not as it was written."""


@dataclass(frozen=True)
class Header:
    """root: the digest that the first step is built on."""

    job: Fingerprint
    root: str


class Entries:
    """The journal's files. Rank 0 alone uses this."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._folder = workspace, workspace.folder

    def header(self) -> Header | None:
        """Of the job whose work is on disk, if that can be read."""
        try:
            header = json.loads((self._folder / _HEADER).read_bytes())
            if header["format_version"] > FORMAT_VERSION:
                raise unresumable(self._workspace, "it was written by a newer distq")
            job = header["job"]
            if not self._workspace.holds_work():
                return None
            if header["format_version"] > 1:
                return Header(job, header["root"])
            # The first release wrote no layout, and gave embeddings at least 6 bits.
            later, bits = (self._folder / "layout.safetensors").exists(), job["bits"]
            embed_bits = max(bits, min(max(bits + 1, 4), 6) if later else 6)
            return Header(upgraded(job, embed_bits), digest(job))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None  # each entry still proves which job it belongs to

    def write_header(self, header: Header) -> None:
        with self._workspace.writing():
            document = {"format_version": FORMAT_VERSION, **vars(header)}
            self._partial.write_text(json.dumps(document, indent=2) + "\n")
            self._commit(_HEADER)

    def write(self, name: str, entry: Entry, after: str) -> None:
        metadata = {"facts": json.dumps(entry.facts), "checksum": entry.checksum, "after": after}
        with self._workspace.writing():
            writer.save_arrays(self._partial, entry.arrays, metadata)
            self._commit(self.file_of(name).name)

    def file_of(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def read(self, name: str, after: str) -> Entry | None:
        """The entry, if it exists and was built on the steps whose digest is `after`."""
        file = self.file_of(name)
        if not file.exists():
            return None
        try:
            loaded: Any = mx.load(str(file), return_metadata=True)
            arrays, metadata = loaded
            mx.eval(arrays)
            entry = Entry(arrays, json.loads(metadata["facts"]))
            if entry.checksum != metadata["checksum"]:
                raise Damaged(file)
            return entry if metadata["after"] == after else None
        except (RuntimeError, ValueError, KeyError, IndexError, MemoryError) as error:
            raise Damaged(file) from error

    @property
    def _partial(self) -> Path:
        return self._folder / "partial" / "entry.safetensors"

    def _commit(self, name: str) -> None:
        flush(self._partial)
        self._partial.replace(self._folder / name)
        flush(self._folder)


def unresumable(workspace: Workspace, reason: str) -> DistqError:
    return DistqError(
        f"An unfinished job for {workspace.output} cannot be resumed: {reason}. "
        "Repeat its command to carry on, or pass --restart to discard it."
    )
