"""A loaded model, its vocabulary and its answers."""

import asyncio
import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from distq.api.calls import (
    OnProgress,
    Place,
    callable_with_two,
    checking,
    require_names,
    taking,
)
from distq.api.process import prepare_device
from distq.errors import DistqError, paths_explained
from distq.generate import worker
from distq.generate.answer import Chunks, Watch
from distq.generate.chunks import Chunk
from distq.generate.prompts import prompt_tokens
from distq.generate.session import Session
from distq.generate.vocabulary import Words
from distq.settings.generate import Request


class Generation:
    """An answer's chunks, for `for` or for `async for`. Work is done only as they are drawn.

    seed: the one that it samples with.
    """

    def __init__(self, chunks: Chunks, watch: Watch, seed: int | None = None) -> None:
        self._draw = functools.partial(worker.draw, chunks)
        self._close = functools.partial(worker.close, chunks)
        self._watch, self.seed = watch, seed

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

    _is_finalizing = staticmethod(sys.is_finalizing)  # by then a module's names may be gone

    def __del__(self) -> None:
        if not self._is_finalizing():
            worker.submit(self._close)


@dataclass(frozen=True, kw_only=True)
class _Call(Request):
    on_progress: OnProgress | None = None


class Vocabulary:
    """What `load_vocabulary` returns: a model's tokens, without its weights.

    size: how many tokens there are. context_length: the most that the model reads, if it says.
    """

    def __init__(self, words: Words) -> None:
        self._words = words
        self.size, self.context_length = words.size, words.folder.context_length

    @checking
    def tokenize(self, text: str, *, special_tokens: bool = False) -> list[int]:
        """special_tokens: add those that the model puts around a plain text, such as its BOS."""
        return self._words.encode(text, special_tokens)

    @checking
    def detokenize(self, ids: Sequence[int], *, special_tokens: bool = True) -> str:
        """special_tokens: whether their text is kept."""
        return self._words.decode(ids, special_tokens)

    @taking(Request)
    def prompt_ids(self, request: Request) -> list[int]:
        """What `generate` would read for the same arguments, but for images and a prompt cache."""
        self._words.require_known(request.ids)
        return prompt_tokens(self._words.tokenizer, request)

    @taking(Request)
    def count_tokens(self, request: Request) -> int:
        """How many `prompt_ids` there are, with all that the chat template adds."""
        self._words.require_known(request.ids)
        return len(prompt_tokens(self._words.tokenizer, request))


class Model(Vocabulary):
    """What `load` returns. It keeps the KV caches of its latest answers, for the next prompts."""

    def __init__(self, session: Session) -> None:
        super().__init__(session.words)
        self._session = session

    @taking(_Call)
    def generate(self, request: _Call) -> Generation:
        """Answer a prompt. The keywords are the flags of `distq generate`, and `on_progress`."""
        watch = Watch(callable_with_two(request.on_progress))
        chunks = worker.run(lambda: self._session.generate(request, watch))
        return Generation(chunks, watch, request.seed)

    @checking
    def set_draft_model(
        self, model: Place | None, *, on_progress: OnProgress | None = None
    ) -> None:
        """Load a draft model in place of the present one, or drop that with None."""
        draft = None
        if model is not None:
            require_names(draft_model=model)
            progress = Loading(on_progress)
            draft = progress.load(lambda: self._session.new_draft(os.fspath(model)))
        worker.run(lambda: self._session.use_draft(draft))


class Loading:
    """Passes the progress of loading to the caller's callback, and its wish to cancel back."""

    def __init__(self, callback: OnProgress | None) -> None:
        self._callback, self.cancelled = callable_with_two(callback), False

    def load(self, begin: Callable[[], Session]) -> Session:
        """Only the download is left to the calling thread, so that other models go on answering."""
        with paths_explained():
            worker.run(prepare_device)
            session = worker.run(begin)
            session.download()
            worker.run(lambda: session.load_weights(self._advance))
        return session

    def _advance(self, done: int, total: int) -> None:
        if self.cancelled or (self._callback and self._callback(done, total) is False):
            raise DistqError("Loading was cancelled. Load the model again to use it.")
