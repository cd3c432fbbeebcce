"""Downloads from the hub, with its failures in words."""

import contextlib
import errno
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm

from distq.errors import DistqError, first_line

_QUIET_SECONDS = 1
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


class Unreachable(DistqError):
    """The hub gave no answer, and its cache has none either."""


class Silent(tqdm):
    """No bar at all, for a small file."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


class _SlowDownloadBar(tqdm):
    """Of the hub's three bars, the one that counts bytes, and not for a look into the cache.

    It shows without a terminal too, as standard error is a pipe under mpirun.
    """

    open_bars = contextlib.ExitStack()  # the hub leaves them open, and their line unfinished

    def __init__(self, *args: Any, **options: Any) -> None:
        wanted = options.get("unit") == "B" and not str(options.get("name")).endswith("transfer")
        ours = {"disable": bool(options.get("disable")) or not wanted, "desc": "Downloading"}
        self._due = time.monotonic() + _QUIET_SECONDS
        pace = {"delay": _QUIET_SECONDS, "mininterval": 1, "position": 0}
        super().__init__(*args, **options | ours | pace)
        self.open_bars.callback(self.close)

    def refresh(self, *args: Any, **options: Any) -> None:
        if time.monotonic() >= self._due:  # the hub's own calls ignore the delay
            super().refresh(*args, **options)

    def set_description(self, *args: Any, **options: Any) -> None:
        """Keep our description: the hub's own speaks of its storage."""


def download(
    name: str, revision: str | None, patterns: Iterable[str], ignored: Iterable[str] = ()
) -> Path:
    """The snapshot's folder. Without a network it may lack files, as other tools fetch fewer."""
    with _explained(name, revision), _SlowDownloadBar.open_bars:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=list(patterns),
                    ignore_patterns=list(ignored),
                    tqdm_class=_SlowDownloadBar,
                )
            )
        except hub_errors.LocalEntryNotFoundError as error:
            if partial := getattr(error, "snapshot_path", None):
                return Path(partial)
            raise


def known_files(name: str, revision: str) -> dict[str, int] | None:
    """A commit's file sizes by name, as the cache has noted them. Older clients noted none."""
    try:
        entries = huggingface_hub.get_cached_repo_tree(name, revision=revision)
    except hub_errors.CachedRepoTreeNotFoundError:
        return None
    return {entry.path: entry.size for entry in entries}


def file_sizes(name: str, revision: str) -> dict[str, int]:
    if known := known_files(name, revision):
        return known
    with _explained(name, revision):
        entries = huggingface_hub.HfApi().list_repo_tree(name, revision=revision, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def reason_of(error: BaseException) -> str:
    """The hub's own words, which its client puts after a line with little but a request id."""
    for link in (error, error.__cause__):
        if message := getattr(link, "server_message", None):
            return " ".join(str(message).split()).rstrip(".")
    return first_line(error.__cause__ or error)


@contextlib.contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.HFValidationError as error:
        raise DistqError(
            f"There is no folder {name}, nor is that a hub id such as Qwen/Qwen3-8B. "
            "Check the spelling."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise DistqError(f"{name} has no revision {revision}. Check --revision.") from error
    except hub_errors.GatedRepoError as error:
        raise DistqError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run: hf auth login"
        ) from error
    except Exception as error:  # the HTTP client's errors are no OSErrors, and vary by release
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise DistqError(
                f"Downloading {name} failed: {error.strerror}. Check the space and permissions of "
                "the hub's cache, or move it with HF_HOME; the same command then carries on."
            ) from error
        raise Unreachable(
            f"There is no folder {name}, and the hub did not supply it: {reason_of(error)}. "
            "Check the spelling and the network; for a gated or private model, run: hf auth login"
        ) from error


def hub_cache() -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE)
