"""Publish a checkpoint on the Hub, in one commit.

The Hub stores a shard under its checksum as it arrives, so an upload that is repeated sends only
the shards that are still missing.
"""

import contextlib
import fnmatch
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from distq.checkpoint import card, family, places, provenance
from distq.errors import DistqError, UsageError, first_line
from distq.events import Info, Listener

_WEIGHTS = ("*.safetensors", "*.gguf", "*.bin", "*.npz")
_LOG_IN = "Run `hf auth login` with a token that may write."


def check(repository: str, finished: Path | None, overwrite: bool) -> None:
    """Refuse now what would fail after hours. finished: the output, if it holds the result."""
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
        _require_free(repository, _files_in(repository), finished, overwrite)


def publish(repository: str, output: Path, overwrite: bool, report: Listener) -> None:
    """A new repository is private until it is whole. One that was there keeps its visibility."""
    api, note, names = HfApi(), places.upload_file(output), _own_files(output)
    with _explained(repository):
        theirs = _files_in(repository)
        _require_free(repository, theirs, output, overwrite)  # hours may have passed
        if theirs is None:
            note.write_text(repository)
            api.create_repo(repository, private=True, exist_ok=True)
        report(Info(f"Uploading {output} to {repository}."))
        stale = [
            name
            for name in (theirs or {}).keys() - names
            if _matches(name, *_WEIGHTS, *places.OF_A_MODEL)
        ]
        api.create_commit(
            repository,
            [
                *(CommitOperationDelete(name) for name in sorted(stale)),
                *(
                    CommitOperationAdd(name, _content(output / name, repository))
                    for name in sorted(names)
                ),
            ],
            commit_message="Add a checkpoint made with distq",
        )
        if note.exists() and note.read_text() == repository:
            api.update_repo_settings(repository, private=False)
            note.unlink()


def _own_files(output: Path) -> set[str]:
    """A folder may also hold files of the user's, which are not for the world."""
    record = provenance.read_provenance(output)
    listed = (
        record.files
        if record and record.files
        else [f.name for f in output.iterdir() if _matches(f.name, *places.OF_A_MODEL)]
    )
    names = {*listed, card.FILE_NAME, provenance.FILE_NAME, family.PLOT}
    return {name for name in names if (output / name).is_file()}


def _content(file: Path, repository: str) -> Path | bytes:
    return (
        card.on_the_hub(file.read_text("utf-8"), repository).encode()
        if file.name == card.FILE_NAME
        else file
    )


def _may_write(user: dict[str, Any], repository: str) -> bool:
    owner, token = repository.partition("/")[0].lower(), user.get("auth", {}).get("accessToken", {})
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", ())
        named = (
            s for s in scopes if str(s["entity"].get("name")).lower() in (owner, repository.lower())
        )
        return any("repo.write" in scope["permissions"] for scope in named)
    owners = [user, *(org for org in user.get("orgs", ()) if org.get("roleInOrg") != "read")]
    return token.get("role") != "read" and owner in (one["name"].lower() for one in owners)


def _files_in(repository: str) -> dict[str, str] | None:
    """By name, git's id for each. None if there is no such repository."""
    try:
        entries = list(HfApi().list_repo_tree(repository, recursive=True))
    except errors.RepositoryNotFoundError:
        return None
    return {entry.path: entry.blob_id for entry in entries if isinstance(entry, RepoFile)}


def _require_free(
    repository: str, theirs: dict[str, str] | None, output: Path | None, overwrite: bool
) -> None:
    if overwrite or not theirs or not any(_matches(name, *_WEIGHTS) for name in theirs):
        return
    record = (output / provenance.FILE_NAME).read_bytes() if output else b""
    if (
        theirs.get(provenance.FILE_NAME)
        != hashlib.sha1(b"blob %d\0%b" % (len(record), record)).hexdigest()
    ):
        raise DistqError(
            f"{repository} already holds a model. Pass --overwrite to replace it, or choose "
            "another --upload-repo."
        )


def _matches(name: str, *patterns: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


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
        remedy = _LOG_IN if status in (401, 403) else "Check the network."
        raise DistqError(
            f"The Hub did not answer for {repository} as it should: {first_line(error)}. {remedy} "
            "The same command then carries on, and loses nothing."
        ) from error
