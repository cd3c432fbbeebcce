"""One thread for all generation through the API.

MLX's streams and unevaluated arrays belong to the thread that made them, and mlx-lm's loops hold
a stream open between tokens. With the work here, any thread or event loop may draw the chunks.
"""

import atexit
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

import mlx.core as mx

from distq.backend.kernels import fast_kernels

T = TypeVar("T")
# Unlike an executor's queue, this one may be written to by a finalizer.
_jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
_closed = threading.Event()
# Held here, since the garbage collector would close them on whichever thread it runs.
_open: set[Generator[Any, None, None]] = set()


def submit(work: Callable[[], T]) -> Future[T]:
    result: Future[T] = Future()
    if _closed.is_set():
        result.set_exception(RuntimeError("Python is shutting down"))
    else:
        _jobs.put((work, result))
    return result


def run(work: Callable[[], T]) -> T:
    if threading.current_thread() is _thread:  # from a callback
        return work()
    return submit(work).result()


def draw(items: Generator[T, None, None]) -> T | None:
    """To be run here: the next item, or None after the last."""
    _open.add(items)
    item = None
    try:
        item = next(items, None)
    finally:
        if item is None:
            _open.discard(items)
    return item


def close(items: Generator[Any, None, None]) -> None:
    """To be run here, for a generator that is left unfinished."""
    _open.discard(items)
    items.close()


def _serve() -> None:
    while True:
        _do(*_jobs.get())


def _do(work: Callable[[], Any], result: Future[Any]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            with fast_kernels():
                outcome = work()
        except BaseException as error:
            result.set_exception(error)
        else:
            result.set_result(outcome)


@atexit.register
def _settle() -> None:
    """Park the thread at exit: one that used MLX aborts Python if it wakes during shutdown."""

    def finish() -> None:
        for items in list(_open):
            close(items)
        mx.synchronize()

    last = submit(finish)
    _closed.set()
    last.result()


# mx.import_function binds to a device's first stream, which must therefore not be our thread's.
for _device in (mx.default_device(), mx.cpu):
    mx.default_stream(_device)
_thread = threading.Thread(target=_serve, name="distq-generate", daemon=True)
_thread.start()
