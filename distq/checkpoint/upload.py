"""Publish a checkpoint on the Hub, in one commit, and no more widely than its source.

The Hub stores a shard under its checksum as it arrives, so an upload that is repeated sends only
the shards that are still missing.
"""

import contextlib
import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from distq.checkpoint import card, contract, places, provenance
from distq.checkpoint.provenance import Provenance
from distq.errors import DistqError, UsageError, first_line
from distq.events import Info, Listener, Notice
from distq.sources.folder import ModelFolder
from distq.sources.hub import Silent, reason_of
from distq.sources.tokenizer import matching

_WEIGHTS = ("*.safetensors", "*.bin", "*.npz")
_LOG_IN = "Run `hf auth login` with a token that may write."
# A card on the Hub ends with a digest of itself, which shows whether someone has edited it.
_STAMP = b"\n<!-- distq %b -->\n"
_FRONT_MATTER = re.compile(rb"(?s)\s*(---.*?\n---)?\s*")


@dataclass(frozen=True)
class Destination:
    """public: what the user asked of a new repository, if anything."""

    repository: str
    source: ModelFolder
    public: bool | None
    overwrite: bool


@dataclass(frozen=True)
class Uploaded:
    """visibility: public, gated or private."""

    repository: str
    visibility: str


@dataclass(frozen=True)
class _Remote:
    """A repository as it stands. record: its distq.json, or empty.

    files: by name, the SHA-256 of a large file, or else git's id.
    """

    visibility: str
    files: dict[str, str]
    record: dict[str, Any]

    @property
    def sent_by_distq(self) -> set[str]:
        if not self.record:
            return set()
        listed = self.record.get("files") or matching(self.files, *places.OF_A_MODEL)
        return {*listed, provenance.FILE_NAME, card.PLOT} & self.files.keys()

    def holds(self, made: Provenance | None) -> bool:
        if made is None:
            return False
        same_weights = self.record.get("checksums", {}) == made.checksums
        same_inputs = self.record.get("inputs", made.inputs) == made.inputs
        return self.record.get("shards") == made.shards and same_weights and same_inputs


def check(destination: Destination, finished: Path | None) -> None:
    """Refuse now what would fail after hours. finished: the output, if it holds the result."""
    repository = destination.repository
    try:
        validate_repo_id(repository)
    except errors.HFValidationError as error:
        raise UsageError(
            f"--upload-repo: {first_line(error)}. Give a name like you/Model-4bit."
        ) from error
    if "/" not in repository:
        raise UsageError(
            f"--upload-repo {repository} has no owner. Write it like OWNER/{repository}."
        )
    with _explained(repository):
        user, owner = HfApi().whoami(), repository.partition("/")[0]
        if not _may_write(user, repository):
            raise DistqError(
                f"The token of {user['name']} may not write to {repository}. {_LOG_IN} The owner, "
                f"{owner}, must be you or one of your organisations."
            )
        _inspect(destination, provenance.read_provenance(finished) if finished else None)


def require_whole(folder: Path, is_draft: bool = False) -> None:
    """Just before an upload, as hours may have passed since the files were written."""
    made = provenance.read_provenance(folder)
    if damaged := made.damage(folder) if made else provenance.FILE_NAME:
        raise DistqError(
            f"{folder / damaged} is damaged or absent, so nothing is uploaded. Restore it, or "
            "repeat the command with --overwrite to make it again."
        )
    with tempfile.TemporaryDirectory(prefix="distq-") as sent:  # the user's own files stay here
        for name in _own_files(folder):
            Path(sent, name).parent.mkdir(exist_ok=True)
            Path(sent, name).symlink_to(folder / name)
        if not is_draft and (broken := contract.violations(Path(sent))):
            raise DistqError(f"{folder} has been altered, so nothing is uploaded: {broken[0]}")


def publish(destination: Destination, folder: Path, report: Listener) -> Uploaded:
    """A repository that is there keeps its visibility, and every file that is not distq's."""
    repository, made = destination.repository, provenance.read_provenance(folder)
    with _explained(repository):
        remote = _inspect(destination, made)  # hours may have passed
        if remote is None:
            is_public = destination.public
            is_public = _is_open(destination.source) if is_public is None else is_public
            HfApi().create_repo(repository, private=not is_public)
            remote = _Remote("public" if is_public else "private", {}, {})
        report(Info(f"Uploading {folder} to {repository}, which is {remote.visibility}."))
        names = _own_files(folder)
        contents = {name: _content(folder / name, repository) for name in names}
        if not destination.overwrite:
            theirs = [n for n in sorted(names) if _is_theirs(n, contents[n], remote, repository)]
            contents = {name: contents[name] for name in names.difference(theirs)}
            if theirs:
                kept = f"Kept as they are in {repository}: {', '.join(theirs)}."
                report(Notice(f"{kept} --overwrite replaces them."))
        stale = remote.sent_by_distq - names
        _commit(repository, contents, stale, "Add a checkpoint made with distq")
    return Uploaded(repository, remote.visibility)


def update_card(repository: str, folder: Path) -> None:
    """Once the repositories that it links to are there. A card that someone has edited stays."""
    if (folder / card.FILE_NAME).exists():
        with _explained(repository):
            theirs = _download(repository, card.FILE_NAME)
            ours = _content(folder / card.FILE_NAME, repository)
            if theirs != ours and _is_unedited(theirs):
                _commit(repository, {card.FILE_NAME: ours}, set(), "Link to the other sizes")


def _commit(repository: str, files: dict[str, Path | bytes], stale: set[str], message: str) -> None:
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name) for name in sorted(stale)),
        *(CommitOperationAdd(name, files[name]) for name in sorted(files)),
    ]
    HfApi().create_commit(repository, operations, commit_message=message)


def _inspect(destination: Destination, made: Provenance | None) -> _Remote | None:
    """The repository, unless the upload would harm it or the source. None if there is none."""
    repository, source = destination.repository, destination.source
    if (info := _info(repository)) is None:
        return None
    origin = _info(source.name) if source.revision else None  # under its present name
    if source.revision and info.id.lower() == (origin.id if origin else source.name).lower():
        raise DistqError(
            f"{repository} is the source, which an upload never replaces. Choose another "
            "--upload-repo."
        )
    entries = HfApi().list_repo_tree(repository, recursive=True)
    files = {
        entry.path: entry.lfs.sha256 if entry.lfs else entry.blob_id
        for entry in entries
        if isinstance(entry, RepoFile)
    }
    remote = _Remote(_visibility(info), files, _record(repository, files))
    _require_no_other_model(destination, remote, made)
    order = ("private", "gated", "public").index
    widest = "public" if not source.revision else _visibility(origin) if origin else "private"
    if destination.public is False and remote.visibility != "private":
        raise DistqError(
            f"{repository} is {remote.visibility}, and a private one is wanted. Make it "
            "private on the Hub, or choose another --upload-repo."
        )
    if order(remote.visibility) > order(widest) and not destination.public:
        raise DistqError(
            f"The source is {widest}, and {repository} is {remote.visibility}. Pass --public if "
            "you mean that, or choose another --upload-repo."
        )
    return remote


def _require_no_other_model(
    destination: Destination, remote: _Remote, made: Provenance | None
) -> None:
    others = {name for name in remote.files.keys() - remote.sent_by_distq if "/" not in name}
    # Beside distq's own checkpoint, only what a loader would take for a shard is in the way.
    patterns = ("model*.safetensors",) if remote.record else (*_WEIGHTS, *places.OF_A_MODEL)
    if foreign := matching(others, *patterns):
        raise DistqError(
            f"{destination.repository} already holds a model that distq did not put there, with "
            f"{min(foreign)}. Choose another --upload-repo, or delete its files on the Hub."
        )
    if remote.record and not (destination.overwrite or remote.holds(made)):
        raise DistqError(
            f"{destination.repository} already holds another checkpoint of distq's. Pass "
            "--overwrite to replace it, or choose another --upload-repo."
        )


def _is_theirs(name: str, ours: Path | bytes, remote: _Remote, repository: str) -> bool:
    """Whether the repository's file differs from ours, and so may be someone's work."""
    if name not in remote.files or name in (provenance.FILE_NAME, card.PLOT):
        return False
    if name == card.FILE_NAME:
        return not _is_unedited(_download(repository, name))
    assert isinstance(ours, Path)
    is_large = len(remote.files[name]) == 64
    start = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % ours.stat().st_size)
    with ours.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest() != remote.files[name]


def _is_unedited(text: bytes) -> bool:
    """Of a card: it is distq's, or has no words at all, as the Hub makes it."""
    body = text[: -len(_stamp(b""))]
    return text == body + _stamp(body) or bool(_FRONT_MATTER.fullmatch(text))


def _stamp(text: bytes) -> bytes:
    return _STAMP % hashlib.sha256(text).hexdigest()[:12].encode()


def _is_open(source: ModelFolder) -> bool:
    """Whether anyone may download all that the checkpoint is made from."""
    has_local_adapter = source.adapter and source.adapter.file.parent != source.path.resolve()
    info = _info(source.name) if source.revision and not has_local_adapter else None
    return info is not None and _visibility(info) == "public"


def _info(repository: str) -> ModelInfo | None:
    try:
        return HfApi().model_info(repository)
    except errors.RepositoryNotFoundError:
        return None


def _visibility(info: ModelInfo) -> str:
    return "private" if info.private is not False else "gated" if info.gated else "public"


def _record(repository: str, files: dict[str, str]) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if provenance.FILE_NAME in files:
            record = json.loads(_download(repository, provenance.FILE_NAME))
            return record if isinstance(record, dict) and "shards" in record else {}
    return {}


def _download(repository: str, name: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="distq-") as cache:
        return Path(
            str(HfApi().hf_hub_download(repository, name, cache_dir=cache, tqdm_class=Silent))
        ).read_bytes()


def _own_files(folder: Path) -> set[str]:
    """The files that distq wrote. The folder may also hold the user's, which are not uploaded."""
    made = provenance.read_provenance(folder)
    listed = (made.files if made else None) or ()
    names = {*listed, card.FILE_NAME, provenance.FILE_NAME, card.PLOT}
    return {name for name in names if (folder / name).is_file()}


def _content(file: Path, repository: str) -> Path | bytes:
    if file.name != card.FILE_NAME:
        return file
    text = card.on_the_hub(file.read_text("utf-8"), repository).encode()
    return text + _stamp(text)


def _may_write(user: dict[str, Any], repository: str) -> bool:
    owner, token = repository.partition("/")[0].lower(), user.get("auth", {}).get("accessToken", {})
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", ())
        named = (
            s for s in scopes if str(s["entity"].get("name")).lower() in (owner, repository.lower())
        )
        return any("repo.write" in scope["permissions"] for scope in named)
    orgs = (
        org for org in user.get("orgs", ()) if org.get("roleInOrg") not in ("read", "no_access")
    )
    return token.get("role") != "read" and owner in (one["name"].lower() for one in (user, *orgs))


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except DistqError:
        raise
    except errors.LocalTokenNotFoundError as error:
        raise DistqError(f"--upload-repo needs a token for the Hub. {_LOG_IN}") from error
    except Exception as error:  # the HTTP client's errors are no OSErrors, and vary by release
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = "Check the network." if status is None else "See to that, or try later."
        raise DistqError(
            f"The Hub did not answer for {repository} as it should: {reason_of(error)}. "
            f"{_LOG_IN if status in (401, 403) else remedy} The same command then carries on, and "
            "loses nothing."
        ) from error
