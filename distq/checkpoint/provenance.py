"""distq's own account of a checkpoint, in a file of its own since loaders reject unknown keys."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distq.checkpoint import writer
from distq.checkpoint.places import OLD_DRAFT_FILE, log_file
from distq.errors import DistqError
from distq.events import finite
from distq.sources.adapter import read_adapter
from distq.sources.folder import LOCAL, ModelFolder
from distq.sources.identity import folder_digest, sha256_of

FILE_NAME = "distq.json"
FORMAT_VERSION = 4


@dataclass(frozen=True)
class Provenance:
    """source: a hub id or a folder. job: its fingerprint. shards: their sizes, by name.

    adapter: its folder, if one was merged. checksums: each shard's SHA-256, from version 2.
    basis: the rotation of the residual stream, if any. files: all that the job wrote.
    inputs: the SHA-256 of what was taken from each of the source's files, from version 4.
    source_digest: of a hub source's files, by which a copy in a folder is known.
    has_draft: whether a draft head belongs beside it.
    training: `origin`, a digest of what it began with; `due`, the seconds and steps that a
        `quantize` job has yet to train it for; the last gain's `tokens` and `kl_before`;
        `pass`, which is "kept" if it was rounded again; and `pass_text`, a `PassText`.

    Nothing private is in the file. It names a folder `local:NAME`, and has no
    `calibration_marks` (see `distq.calibration.overlap`). `read_provenance` takes the paths and
    the marks from the run log.
    """

    source: str
    revision: str | None
    job: dict[str, Any]
    shards: dict[str, int]
    report: dict[str, Any]
    adapter: str | None = None
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)
    basis: dict[str, Any] | None = None
    files: list[str] | None = None
    inputs: dict[str, str] | None = None
    source_digest: str | None = None
    has_draft: bool = False
    training: dict[str, Any] = dataclasses.field(default_factory=dict)
    calibration_marks: str = ""
    format_version: int = FORMAT_VERSION

    def was_made_from(self, source: ModelFolder, downloads: bool = True) -> bool:
        """Whatever adapter it has. The hub's cache names a revision's folder by its commit.

        A folder and a model on the hub are compared by their contents. Without `downloads`, the
        hub's is then taken on trust.
        """
        if source.path.name == self.revision:
            return True
        if source.revision and self.revision:
            return False
        if source.revision and not downloads:
            return True
        source.fetch_weights()
        digest = self.source_digest or str(self.job["model"]).removeprefix("revision ")
        return folder_digest(source) == digest

    def with_adapter(self, source: ModelFolder, downloads: bool = True) -> ModelFolder:
        """What the job quantized, if `source` is the model that it read."""
        if self.adapter is None or source.adapter:
            return source
        if not self.was_made_from(source, downloads):
            remark = (
                f"The checkpoint has an adapter merged in, and {source.name} is not the very "
                "model that it was merged into. It is compared as it is, without the adapter."
            )
            return dataclasses.replace(source, remarks=[remark])
        remedy = "Restore it, or merge it yourself and pass the result as --source."
        if self.adapter.startswith(LOCAL) or not Path(self.adapter).is_dir():
            raise DistqError(f"The merged adapter {self.adapter} cannot be found. {remedy}")
        adapter = read_adapter(self.adapter)
        if adapter.digest != self.job["adapter_path"]:
            raise DistqError(f"The adapter {self.adapter} has changed since the job. {remedy}")
        return source.with_adapter(adapter)

    def damage(self, folder: Path) -> str | None:
        """The first file of weights that is not as it was written, or other file that is absent."""
        needed = {"config.json", *(self.files or ())} - {"README.md", OLD_DRAFT_FILE}
        wrong = {name for name, _ in shard_sizes(folder).items() ^ self.shards.items()}
        wrong |= {name for name in needed if not (folder / name).is_file()}
        changed = (n for n, known in self.checksums.items() if sha256_of(folder / n) != known)
        return min(wrong) if wrong else next(changed, None)

    def describing(self, folder: Path) -> "Provenance":
        """Return the record with the files and hashes of a new checkpoint's folder."""
        shards, files = shard_sizes(folder), filter(Path.is_file, folder.rglob("*"))
        return dataclasses.replace(
            self,
            shards=shards,
            checksums={name: sha256_of(folder / name) for name in shards},
            files=sorted(str(file.relative_to(folder)) for file in files),
        )

    def write(self, folder: Path) -> None:
        def public(path: str) -> str:
            return LOCAL + Path(path.removeprefix(LOCAL)).name

        document = {"format_version": None} | dataclasses.asdict(self)
        document["source"] = self.source if self.revision else public(self.source)
        document["adapter"] = self.adapter and public(self.adapter)
        del document["calibration_marks"]
        writer.rewrite(folder / FILE_NAME, (json.dumps(finite(document), indent=2) + "\n").encode())

    def private_notes(self) -> dict[str, dict[str, str]]:
        """For the run log: what `write` leaves out, each by a digest that the file has."""
        paths = {self.job["model"]: None if self.revision else self.source}
        paths[self.job.get("adapter_path")] = self.adapter
        marks = self.calibration_marks
        return {
            "paths": {key: p for key, p in paths.items() if p and not p.startswith(LOCAL)},
            "marks": {_text_key(self.report): marks} if marks else {},
        }


def _text_key(report: dict[str, Any]) -> str:
    return str((report.get("calibration") or report.get("held_out") or {}).get("sha256"))


def shard_sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in sorted(folder.glob("model*.safetensors"))}


def read_provenance(folder: Path) -> Provenance | None:
    """None for a checkpoint that another tool made."""
    file = folder / FILE_NAME
    if not file.exists():
        return None
    try:
        document = json.loads(file.read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise DistqError(f"{file} was written by a newer distq. Upgrade distq to read it.")
        if document["format_version"] < 4:
            document["has_draft"] = (folder / OLD_DRAFT_FILE).exists()
        noted = _noted(folder.resolve())
        for key, setting in (("source", "model"), ("adapter", "adapter_path")):
            if str(document.get(key)).startswith(LOCAL):
                document[key] = noted["paths"].get(document["job"][setting], document[key])
        marks = noted["marks"].get(_text_key(document["report"]), "")
        document.setdefault("calibration_marks", marks)
        fields = (field.name for field in dataclasses.fields(Provenance))
        return Provenance(**{name: document[name] for name in fields if name in document})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DistqError(
            f"{file} is damaged ({error!r}). Restore it, or remove it and pass --source."
        ) from error


def _noted(output: Path) -> dict[str, dict[str, str]]:
    """Look a private note up in the logs beside the output, which may have been renamed."""
    noted: dict[str, dict[str, str]] = {"paths": {}, "marks": {}}
    for log in [*sorted(output.parent.glob(log_file(Path("*")).name)), log_file(output)]:
        with contextlib.suppress(OSError):
            for line in (line for line in log.read_bytes().splitlines() if b'"paths"' in line):
                # A job that was killed leaves half a line.
                with contextlib.suppress(ValueError, AttributeError, TypeError):
                    event = json.loads(line)
                    for kind, notes in noted.items():
                        notes.update(event.get(kind, {}))
    return noted
