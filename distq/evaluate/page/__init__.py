"""`--report`: one page that needs no script, font or network."""

import contextlib
import os
from datetime import UTC, datetime
from importlib import resources
from pathlib import Path

import jinja2

import distq
from distq.errors import DistqError
from distq.evaluate import wording
from distq.evaluate.page import charts
from distq.evaluate.quality import VERDICTS, verdict_line
from distq.evaluate.report import VerifyReport
from distq.events import Info, Listener

_SIGNATURE = b'<meta name="generator" content="distq '


def check_destination(name: str | None) -> None:
    """Before the work. Only an earlier report is ever replaced."""
    if name is None:
        return
    path = _path(name)
    try:
        if path.exists():
            start = b"-"
            if path.is_file():
                with path.open("rb") as file:
                    start = file.read(512)
            if start and _SIGNATURE not in start:
                raise DistqError(f"{name} exists, and is not a report. Choose another --report.")
        folder = next(parent for parent in path.parents if parent.exists())
    except OSError as error:
        raise _unwritable(name, error.strerror) from error
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise _unwritable(name, f"{folder} is not a folder that you may write to")


def write(
    name: str | None, reports: list[VerifyReport], listener: Listener, held_out: bool = False
) -> None:
    """held_out: the figures are a job's own, from the windows that it held out."""
    if name is not None:
        save(name, render(reports, held_out), listener)


def save(name: str, html: str, listener: Listener) -> None:
    path = _path(name)
    partial = path.with_name(f".distq-page-{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(html, "utf-8")
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise _unwritable(name, error.strerror) from error
    listener(Info(f"Wrote {name}."))


def render(reports: list[VerifyReport], held_out: bool) -> str:
    return filled("page.html", reports=reports, held_out=held_out)


def filled(template: str, **facts: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(
            lambda name: (resources.files(__name__) / name).read_text("utf-8")
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(
        **facts,
        version=distq.__version__,
        date=datetime.now(UTC).date().isoformat(),
        scale=VERDICTS,
        charts=charts,
        wording=wording,
        verdict_line=verdict_line,
    )
    return wording.printable(page.replace("\r\n", "\n"))


def _path(name: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(name)))


def _unwritable(name: str, cause: str | None) -> DistqError:
    return DistqError(f"Cannot write {name}: {cause}. Choose another --report.")
