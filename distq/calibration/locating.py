"""What each `--data` names: files here, or a dataset on the hub."""

import dataclasses
import glob
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distq.calibration import files
from distq.errors import DistqError, UsageError
from distq.settings.data import OPTIONS, DataSettings, Source

BUILT_IN = ("wikitext", "self")
HUB_PREFIX = "hf:"

_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Local:
    """name: without its folders, since checkpoints publish it.

    root: the file or folder that was named, or None for a glob. binary: what was passed over.
    """

    name: str
    root: Path | None
    files: list[Path]
    binary: list[Path]


def find_files(source: Source) -> Local | None:
    """None for a source that is not made of local files."""
    if source.name in BUILT_IN:
        return None
    path = Path(os.path.expanduser(source.name))
    if not os.path.lexists(path) and _is_dataset(source.name):
        _refuse(source, "files", "format", "quotes")
        return None
    if os.path.isfile(path):
        found = _one_file(path, source)
    elif os.path.isdir(path):
        found = _many(path.resolve().name, path, list(_walk(path)), source)
    elif os.path.exists(path):
        raise DistqError(f"{path} is not a regular file. Save its text in one, and give that.")
    elif re.search(r"[*?[]", source.name):
        matches = map(Path, glob.glob(str(path), recursive=True))
        paths = {file for m in matches for file in (_walk(m) if m.is_dir() else [m])}
        is_deep = re.search(r"[*?[]", str(path.parent))
        found = _many("**/" * bool(is_deep) + path.name, None, list(paths), source)
    else:
        options = f" Its options are {', '.join(OPTIONS)}." * ("=" in source.name)
        raise DistqError(
            f"There is no file {path}. --data takes wikitext, self, a file, a folder, a glob, or "
            f"a hub dataset like {HUB_PREFIX}OWNER/NAME.{options}"
        )
    _refuse(source, "hub datasets", "config", "split", "revision")
    return found


def format_of(path: Path, source: Source) -> str:
    return source.format or _FORMATS.get(_suffix(path), "text")


def data_identity(settings: DataSettings) -> str | None:
    """The data as a fingerprint holds it: contents stand in for paths."""
    return " + ".join(map(_identity, settings.sources)) or None


def public_entries(settings: DataSettings) -> tuple[str, ...]:
    """Each `--data` without its folders. Files of one name get a numbered folder each."""
    names = [_public_name(source) for source in settings.sources]
    alike = Counter(
        name for name, _ in set(zip(names, (s.name for s in settings.sources), strict=True))
    )
    return tuple(
        spelled(
            source, re.sub(f"^({HUB_PREFIX})?", rf"\g<0>{n}/", name) if alike[name] > 1 else name
        )
        for n, (source, name) in enumerate(zip(settings.sources, names, strict=True), 1)
    )


def spelled(source: Source, name: str) -> str:
    """As `--data` takes it, under another name."""
    options = [field for field in dataclasses.fields(source) if field.name != "name"]
    given = [(f.name, value) for f in options if (value := getattr(source, f.name)) != f.default]
    return name + "".join(f",{option}={value}" for option, value in given)


def dataset_folder(source: Source) -> Path | None:
    """Of `hf:FOLDER`, a local copy of a hub dataset."""
    path = Path(os.path.expanduser(source.name.removeprefix(HUB_PREFIX)))
    return path if source.name.startswith(HUB_PREFIX) and path.is_dir() else None


def _public_name(source: Source) -> str:
    if folder := dataset_folder(source):
        return HUB_PREFIX + folder.resolve().name
    local = find_files(source)
    return source.name if local is None else "./" * (local.name in BUILT_IN) + local.name


def _identity(source: Source) -> str:
    name, folder, local = source.name, dataset_folder(source), find_files(source)
    if paths := sorted(_walk(folder)) if folder else local and local.files:
        contents = [(format_of(path, source), _sha256(path)) for path in paths]
        if len(contents) == 1 and contents[0][0] == "text":
            digest = contents[0][1]
        else:
            digest = hashlib.sha256(json.dumps(contents).encode()).hexdigest()
        name = f"sha256 {digest[:16]}"
    return spelled(source, name)


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DistqError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _is_dataset(name: str) -> bool:
    """OWNER/NAME is one, unless it looks like a mistyped path."""
    if name.startswith(HUB_PREFIX):
        return True
    path = Path(name)
    like_a_file = _suffix(path) in (*_FORMATS, ".txt", ".md") or os.path.isdir(path.parent)
    return _HUB_ID.fullmatch(name) is not None and not like_a_file


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _refuse(source: Source, owner: str, *options: str) -> None:
    for option in options:
        if getattr(source, option) is not None:
            raise UsageError(f"--data {source.name}: {option}= is only for {owner}. Remove it.")


def _one_file(path: Path, source: Source) -> Local:
    if format_of(path, source) != "parquet" and (kind := files.binary_kind(path)):
        raise DistqError(
            f"{path} is {kind}. Unpack it, or save it as UTF-8 text, JSON Lines, CSV or Parquet."
        )
    return Local(path.name, path, [path], [])


def _many(name: str, root: Path | None, paths: list[Path], source: Source) -> Local:
    found = Local(name, root, [], [])
    for path in sorted(paths):
        # A file that is named as records must be readable as such.
        named = _suffix(path) in _FORMATS and source.format != "text"
        passed_over = not path.is_file() or (not named and files.binary_kind(path))
        (found.binary if passed_over else found.files).append(path)
    if not found.files:
        raise DistqError(
            f"{source.name} {'holds' if root else 'matches'} no file of text or records. "
            "Check the path."
        )
    return found


def _walk(folder: Path) -> Iterator[Path]:
    """Every file below, but hidden ones. Links to folders are not followed."""

    def fail(error: OSError) -> None:
        raise DistqError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if not name.startswith("."))
