"""distq's own account of a checkpoint, in a file of its own since loaders reject unknown keys."""

import contextlib
import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distq.checkpoint.places import log_file
from distq.errors import DistqError
from distq.events import finite
from distq.sources.adapter import read_adapter
from distq.sources.folder import LOCAL, ModelFolder
from distq.sources.identity import identity

FILE_NAME = "distq.json"
FORMAT_VERSION = 3


@dataclass(frozen=True)
class Provenance:
    """source: a hub id or a folder. job: its fingerprint. shards: their sizes, by name.

    calibration_marks: see `distq.calibration.overlap`. adapter: its folder, if one was merged.
    checksums: each shard's SHA-256. The first releases kept none.
    basis: the rotation of the residual stream, if any. files: all that the job wrote.
    The file names a folder `local:NAME`; `read_provenance` puts back the run log's paths.
    """

    source: str
    revision: str | None
    job: dict[str, Any]
    shards: dict[str, int]
    report: dict[str, Any]
    calibration_marks: str
    adapter: str | None = None
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)
    basis: dict[str, Any] | None = None
    files: list[str] | None = None

    def with_adapter(self, source: ModelFolder) -> ModelFolder:
        """What the job quantized, if `source` is the model that it read."""
        if self.adapter is None:
            return source
        if identity(source)["model"] != self.job["model"]:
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
        return dataclasses.replace(source, adapter=adapter)

    def is_whole(self, folder: Path) -> bool:
        if shard_sizes(folder) != self.shards or not (folder / "config.json").is_file():
            return False
        return not self.checksums or shard_checksums(folder) == self.checksums

    def write(self, folder: Path) -> None:
        document = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        (folder / FILE_NAME).write_text(json.dumps(finite(document), indent=2) + "\n")


def shard_sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in sorted(folder.glob("model*.safetensors"))}


def shard_checksums(folder: Path) -> dict[str, str]:
    found = {}
    for name in shard_sizes(folder):
        with (folder / name).open("rb") as file:
            found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def read_provenance(folder: Path) -> Provenance | None:
    """None for a checkpoint that another tool made."""
    file = folder / FILE_NAME
    if not file.exists():
        return None
    try:
        document = json.loads(file.read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise DistqError(f"{file} was written by a newer distq. Upgrade distq to read it.")
        if document["format_version"] == 1:  # held a folder's path itself, and merged nothing
            document["adapter"] = None
        document = {"checksums": {}, "basis": None, "files": None} | document
        for key, setting in (("source", "model"), ("adapter", "adapter_path")):
            if str(document[key]).startswith(LOCAL):
                paths = _noted_paths(folder.resolve())
                document[key] = paths.get(document["job"][setting], document[key])
        return Provenance(
            **{field.name: document[field.name] for field in dataclasses.fields(Provenance)}
        )
    except (ValueError, KeyError, TypeError) as error:
        raise DistqError(
            f"{file} is damaged ({error!r}). Restore it, or remove it and pass --source."
        ) from error


def _noted_paths(output: Path) -> dict[str, str]:
    """From every log beside the output, which may have been renamed. Its own log holds."""
    own, paths = log_file(output), {}
    for log in [*sorted(output.parent.glob(log_file(Path("*")).name)), own]:
        with contextlib.suppress(OSError):
            for line in log.read_bytes().splitlines():
                # A job that was killed leaves half a line.
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if b'"paths"' in line:
                        paths.update(json.loads(line)["paths"])
    return paths
