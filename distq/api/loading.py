"""Load a model, with or without an event loop, or its vocabulary alone."""

import asyncio
import functools
import os
from collections.abc import Callable
from typing import Any, cast

from distq.api.calls import (
    OnProgress,
    P,
    Place,
    Result,
    checking,
    require_names,
    shown_as,
)
from distq.api.model import Loading, Model, Vocabulary
from distq.api.process import tell
from distq.errors import UsageError
from distq.generate import worker
from distq.generate.session import Session
from distq.generate.vocabulary import Words
from distq.settings import parse_size
from distq.settings.arguments import checked
from distq.settings.generate import CACHE_MEMORY


def _session_of(
    model: Place,
    *,
    adapter_path: Place | None = None,
    draft_model: Place | None = None,
    vision: bool = False,
    trust_remote_code: bool = False,
    cache_memory: str | int = CACHE_MEMORY,
    on_progress: OnProgress | None = None,
) -> tuple[Loading, Callable[[], Session]]:
    require_names(model=model, adapter_path=adapter_path, draft_model=draft_model)
    room = (
        parse_size(cache_memory, "cache_memory") if isinstance(cache_memory, str) else cache_memory
    )
    if room < 0:
        raise UsageError(f"cache_memory {room} is out of range. Give 0 or more.")
    return Loading(on_progress), functools.partial(
        Session,
        os.fspath(model),
        tell,
        adapter_path=None if adapter_path is None else os.fspath(adapter_path),
        draft_model=None if draft_model is None else os.fspath(draft_model),
        vision=vision,
        trusted=trust_remote_code,
        cache_memory=room,
    )


def _loader(
    arguments_of: Callable[P, tuple[Loading, Callable[[], Session]]],
    finish: Callable[[Loading, Callable[[], Session]], Result],
) -> Callable[P, Result]:
    def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
        given = checked(call.__name__, arguments_of, arguments, keywords)
        return finish(*cast(Callable[..., Any], arguments_of)(**given))

    return shown_as(call, arguments_of, finish)


def _load(loading: Loading, begin: Callable[[], Session]) -> Model:
    """A folder or a hub id, ready to generate. With `vision`, through mlx-vlm, for images.

    cache_memory: for the KV caches of earlier chats. on_progress: is told bytes of weights.
    """
    return Model(loading.load(begin))


async def _load_async(loading: Loading, begin: Callable[[], Session]) -> Model:
    """As `load`, with the event loop left free. Cancelling the task cancels the loading."""
    try:
        return await asyncio.to_thread(_load, loading, begin)
    except asyncio.CancelledError:
        loading.cancelled = True
        raise


load, load_async = _loader(_session_of, _load), _loader(_session_of, _load_async)


@checking
def load_vocabulary(model: Place, *, trust_remote_code: bool = False) -> Vocabulary:
    """A folder's or a hub id's tokenizer and chat template. No weights are downloaded."""
    require_names(model=model)
    return Vocabulary(worker.run(lambda: Words(os.fspath(model), trust_remote_code)))
