"""The Python API: the commands' settings as keywords, and their notices through `logging`."""

# ruff: noqa: E402
from distq import backend

_SLOW = backend.prepare()  # before anything imports MLX
backend.ask_for_exact_products()  # a program may generate first, and quantize later

import asyncio
import atexit
import functools
import logging
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from distq import job
from distq.backend import device
from distq.backend.awake import keep_awake
from distq.backend.kernels import fast_kernels
from distq.cluster import Cluster, join
from distq.cluster.members import require_same_versions
from distq.errors import DistqError, UsageError, paths_explained
from distq.evaluate import page
from distq.evaluate import verify as evaluation
from distq.events import Event, Info, Listener, Notice
from distq.generate import worker
from distq.generate.answer import Chunks, Watch
from distq.generate.chunks import Candidate, Chunk, Ending, Token
from distq.generate.session import Session
from distq.generate.trial import Trial
from distq.plan.forecast import Forecast
from distq.run.report import QuantizeReport
from distq.settings import DEFAULT_TIMEOUT, QuantizeSettings, VerifySettings
from distq.settings.generate import Request

__all__ = ["Candidate", "Chunk", "DistqError", "Ending", "Token", "UsageError"]

P = ParamSpec("P")
Settings = TypeVar("Settings")
Result = TypeVar("Result")
_log = logging.getLogger("distq")


class Generation:
    """An answer's chunks, for `for` or for `async for`. Work is done only as they are drawn."""

    def __init__(self, chunks: Chunks, watch: Watch) -> None:
        self._draw = functools.partial(worker.draw, chunks)
        self._close = functools.partial(worker.close, chunks)
        self._watch = watch

    def cancel(self) -> None:
        """From any thread. The next chunk is the last, unless one was already being made."""
        self._watch.cancelled = True

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            chunk = worker.run(self._draw)
        except KeyboardInterrupt:
            self.cancel()
            raise
        if chunk is None:
            raise StopIteration
        return chunk

    async def __anext__(self) -> Chunk:
        try:
            chunk = await asyncio.wrap_future(worker.submit(self._draw))
        except asyncio.CancelledError:
            self.cancel()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def __del__(self) -> None:
        worker.submit(self._close)


@dataclass(frozen=True, kw_only=True)
class _Call(Request):
    on_progress: Callable[[int, int], bool | None] | None = None


def _filled(settings: Callable[..., Settings], arguments: Any, fields: Any) -> Settings:
    def plain(value: object) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return tuple(map(plain, value)) if isinstance(value, list) else value

    return settings(*arguments, **{name: plain(value) for name, value in fields.items()})


def _asking(call: Callable[P, _Call]) -> Callable[Concatenate["Model", P], Generation]:
    def generate(model: "Model", /, *arguments: P.args, **fields: P.kwargs) -> Generation:
        """Answer a prompt. The keywords are the flags of `distq generate`, and `on_progress`."""
        request = _filled(call, arguments, fields)
        watch = Watch(request.on_progress)
        return Generation(worker.run(lambda: model._session.generate(request, watch)), watch)

    return generate


class Model:
    """What `load` returns. It keeps the KV cache of its last answer, for the next prompt."""

    def __init__(self, session: Session) -> None:
        self._session = session

    generate = _asking(_Call)


def load(
    model: str | os.PathLike[str],
    *,
    adapter_path: str | os.PathLike[str] | None = None,
    draft_model: str | os.PathLike[str] | None = None,
    vision: bool = False,
    trust_remote_code: bool = False,
) -> Model:
    """A folder or a hub id, ready to generate. With `vision`, through mlx-vlm, for images."""

    @paths_explained()
    def start() -> Model:
        _prepare_device()
        session = Session(
            os.fspath(model),
            _tell,
            adapter_path=None if adapter_path is None else os.fspath(adapter_path),
            draft_model=None if draft_model is None else os.fspath(draft_model),
            vision=vision,
            trusted=trust_remote_code,
        )
        session.load_weights()
        return Model(session)

    return worker.run(start)


def _command(
    settings: Callable[P, Settings], work: Callable[[Settings, Cluster, Listener], Result]
) -> Callable[P, Result]:
    """A function that takes the fields of `settings`, with their types, on every rank."""

    def command(*arguments: P.args, **fields: P.kwargs) -> Result:
        cluster = _cluster()
        try:
            require_same_versions(cluster.members)
            listener = _tell if cluster.rank == 0 else lambda _: None
            with fast_kernels(), paths_explained():
                return work(_filled(settings, arguments, fields), cluster, listener)
        except BaseException:
            if not cluster.all_fail_too():  # the others would wait for this rank for ever
                print(f"{cluster.name_of(cluster.rank)}: {traceback.format_exc()}", file=sys.stderr)
                cluster.abort(1)
            raise

    command.__name__ = command.__qualname__ = work.__name__.lstrip("_")
    command.__doc__ = f"The keywords are the command's flags, the fields of {settings.__name__}."
    return command


@dataclass(frozen=True)
class Quantized(QuantizeReport):
    """A finished job's report, with the gates that it failed.

    generation: None unless a check was asked for, since it loads the whole checkpoint.
    """

    failures: list[str]
    generation: Trial | None


def _quantize(settings: QuantizeSettings, cluster: Cluster, listener: Listener) -> Quantized:
    if settings.dry_run:
        raise UsageError("A dry run returns a plan, not a report. Call distq.dry_run instead.")
    made, review = job.quantize(settings, cluster, listener)
    cluster.lead(lambda: page.write(settings.report, [review], listener, held_out=True))
    generation = review.generation if settings.asks_for_checks else None
    return Quantized(**vars(made), failures=review.failures, generation=generation)


def _dry_run(settings: QuantizeSettings, cluster: Cluster, listener: Listener) -> Forecast:
    plan = job.dry_run(settings, cluster, listener)
    plan.require_disk_space()
    return plan


quantize = _command(QuantizeSettings, _quantize)
dry_run = _command(QuantizeSettings, _dry_run)
verify = _command(VerifySettings, evaluation.verify)


@functools.cache
def _prepare_device() -> None:
    device.keep_freed_buffers()
    if _SLOW:
        _log.warning(_SLOW)


@functools.cache
def _cluster() -> Cluster:
    """Ranks join once, and stay until the program ends."""
    _prepare_device()
    if warning := keep_awake():
        _log.warning(warning)
    cluster = join(DEFAULT_TIMEOUT)

    @atexit.register
    def leave() -> None:
        if hasattr(sys, "last_value") and not cluster.all_fail_too():  # an uncaught exception
            cluster.abort(1)
        cluster.leave()

    return cluster


def _tell(event: Event) -> None:
    match event:
        case Notice(text):
            _log.warning("%s", text)
        case Info(text):
            _log.info("%s", text)
        case _:
            _log.debug("%s", event)
