"""The finished steps of a job on disk, so that the same command can carry on after a crash.

`journal.json` says which job this is. Each step is one safetensors file, whose metadata holds its
facts, its checksum, and a digest of the job and of the steps that it was built on. So a step that
is redone differently makes those after it void.
"""

import functools
import hashlib
import itertools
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
from distq.events import Listener, Notice
from distq.methods.weights import Weights
from distq.run.destination import flush
from distq.run.fingerprint import Fingerprint, digest, upgraded
from distq.run.workspace import Workspace

FORMAT_VERSION = 3
_HEADER = "journal.json"
_BEFORE_BLOCKS = ("text", "basis", "plan", "embeddings")
_BUILT_ON_THE_JOB_ALONE = ("layout", "source-", "survey-", "training-")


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


@dataclass(frozen=True)
class Journal:
    """Only the first rank of a cluster uses its methods: `resume` has them for all ranks.

    root: the job's digest. runs: of blocks, none of which builds on another.
    done: the checksums of the entries that this run has read or written, by name.
    """

    workspace: Workspace
    root: str
    report: Listener
    runs: tuple[range, ...] = ()
    done: dict[str, str] = field(default_factory=dict)

    def file_of(self, name: str) -> Path:
        return self.workspace.folder / f"{name}.safetensors"

    def read(self, name: str) -> Entry | None:
        """The entry, if it is there, is whole, and was built on the steps of this run."""
        if not self.file_of(name).exists():
            return None
        try:
            entry, metadata = self._open(name)
            mx.eval(entry.arrays)
            if entry.checksum != metadata["checksum"]:
                raise ValueError
            if metadata["after"] != self._built_on(name):
                return None
        except (RuntimeError, ValueError, KeyError, IndexError, MemoryError):
            self.report(Notice(f"The journal's entry for {name} is damaged, and is discarded."))
            return None
        self.done[name] = entry.checksum
        return entry

    def load(self, name: str) -> Entry:
        """An entry that this run has read or written before."""
        if (entry := self.read(name)) is None:
            raise DistqError(
                f"The journal lost its entry for {name} during this run. "
                "Check the disk, then repeat the command to redo it."
            )
        return entry

    def peek(self, name: str) -> Entry:
        """As `load`, but unchecked, and with lazy arrays."""
        return self._open(name)[0]

    def write(self, name: str, entry: Entry) -> None:
        metadata = {"facts": json.dumps(entry.facts), "checksum": entry.checksum}
        with self.workspace.writing():
            writer.save_arrays(
                self._partial, entry.arrays, metadata | {"after": self._built_on(name)}
            )
            self._commit(self.file_of(name))
        self.done[name] = entry.checksum

    def write_header(self, job: Fingerprint) -> None:
        document = {"format_version": FORMAT_VERSION, "job": job, "root": self.root}
        with self.workspace.writing():
            self._partial.write_text(json.dumps(document, indent=2) + "\n")
            self._commit(self.workspace.folder / _HEADER)

    def _open(self, name: str) -> tuple[Entry, dict[str, str]]:
        loaded: Any = mx.load(str(self.file_of(name)), return_metadata=True)
        return Entry(loaded[0], json.loads(loaded[1]["facts"])), loaded[1]

    def _built_on(self, name: str) -> str:
        """The digest of the job, and of the steps that come before this one."""

        def after(start: str, steps: Iterable[str]) -> str:
            earlier = itertools.takewhile(name.__ne__, steps)
            return functools.reduce(
                _digest, (self.done[s] for s in earlier if s in self.done), start
            )

        if name.startswith(_BUILT_ON_THE_JOB_ALONE):
            return self.root
        start, ends = after(self.root, _BEFORE_BLOCKS), []
        if name in _BEFORE_BLOCKS:
            return start
        for run in self.runs:
            blocks = [f"block-{index}" for index in run]
            ends.append(
                after(_digest(start, f"from block {run.start}") if run.start else start, blocks)
            )
            if name in blocks:
                return ends[-1]
        return after(functools.reduce(_digest, ends), ["head"])

    @property
    def _partial(self) -> Path:
        return self.workspace.folder / "partial" / "entry.safetensors"

    def _commit(self, file: Path) -> None:
        flush(self._partial)
        self._partial.replace(file)
        flush(file.parent)


def read_header(workspace: Workspace) -> tuple[Fingerprint, str] | None:
    """The fingerprint and the root of the job whose work is on disk, if they can be read."""
    try:
        header = json.loads((workspace.folder / _HEADER).read_bytes())
        if header["format_version"] > FORMAT_VERSION:
            raise unresumable(workspace, "it was written by a newer distq")
        job = header["job"]
        if not workspace.holds_work():
            return None
        if header["format_version"] > 1:
            return upgraded(job), header["root"]
        # The first release wrote no layout, and gave embeddings at least 6 bits.
        later, bits = (workspace.folder / "layout.safetensors").exists(), job["bits"]
        return upgraded(job, max(bits, min(max(bits + 1, 4), 6) if later else 6)), digest(job)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None  # each entry still proves which job it belongs to


def unresumable(workspace: Workspace, reason: str) -> DistqError:
    return DistqError(
        f"An unfinished job for {workspace.output} cannot be resumed: {reason}. "
        "Repeat its command to carry on, or pass --restart to discard it."
    )


def _digest(before: str, step: str) -> str:
    return hashlib.sha256(f"{before} {step}".encode()).hexdigest()
