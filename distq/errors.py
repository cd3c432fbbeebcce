"""Failures that a user can act on. Each message names the cause and the remedy."""

import contextlib
import tempfile
from collections.abc import Iterator


class DistqError(Exception):
    """The job cannot be done with these inputs."""

    exit_status = 1


class UsageError(DistqError):
    """A setting is invalid, whatever the model and the data."""

    exit_status = 2


class WrongArguments(UsageError, TypeError):
    """A call does not fit its signature. Python's own habit is kept too."""


def first_line(error: BaseException) -> str:
    """A library's reason, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


@contextlib.contextmanager
def paths_explained() -> Iterator[None]:
    """Any path that a user gives may be too long, or a loop of links, wherever it is first used."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # as pathlib has loops
        if not isinstance(cause, OSError) or cause.filename is None:
            raise
        raise DistqError(
            f"Cannot use {cause.filename}: {cause.strerror}. Check that path, or give another."
        ) from error


@contextlib.contextmanager
def temporary_files_in(folder: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DistqError(
            f"Cannot write temporary files in {folder or tempfile.gettempdir()}: "
            f"{error.strerror or error}. Free some space, or choose another --work-dir."
        ) from error
