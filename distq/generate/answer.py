"""From tokens to chunks: text, probabilities, the reason for stopping, and the speeds."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Generator

import mlx.core as mx
import numpy as np

from distq.errors import DistqError
from distq.generate.chunks import Candidate, Chunk, Ending, Reason, Token
from distq.generate.decoding import Cancelled, Steps, Task
from distq.generate.detokenizer import TextStream
from distq.sources.tokenizer import Tokenizer

Chunks = Generator[Chunk, None, None]


class Watch:
    """Prompt progress on its way to the caller, and the wish to cancel on its way back."""

    def __init__(self, callback: Callable[[int, int], bool | None] | None = None) -> None:
        self._callback = callback
        self.cancelled = False
        self.cached = self.done = -1

    def advance(self, done: int, total: int) -> None:
        if self.cached < 0:
            self.cached = done
        if min(done, total) > self.done:
            self.done = min(done, total)
            if self._callback is not None and self._callback(self.done, total) is False:
                self.cancelled = True
        if self.cancelled:
            raise Cancelled


def answer(
    steps: Steps, task: Task, tokenizer: Tokenizer, ends: Collection[int], watch: Watch
) -> Chunks:
    text = TextStream(tokenizer, task.request.stop)
    drafted: list[bool] = []
    last = Chunk("", ())
    reason: Reason = "length"
    times = [time.perf_counter()]
    with contextlib.closing(steps):
        try:
            for chosen, logprobs, from_draft in steps:
                times.append(time.perf_counter())
                task.progress(len(task.prompt))
                token = _describe(chosen, logprobs, from_draft, task, tokenizer)
                drafted.append(from_draft)
                chunk = Chunk("" if chosen in ends else text.add(chosen), (token,))
                if chosen in ends or text.stopped_by or len(drafted) == task.max_tokens:
                    last, reason = chunk, "end" if chosen in ends else "length"
                    break
                yield chunk
                if watch.cancelled:
                    raise Cancelled
        except Cancelled:
            reason = "cancelled"
    rest = text.finish()
    first = times[1] if len(times) > 1 else time.perf_counter()
    ending = Ending(
        reason="stop" if text.stopped_by else reason,
        stop_string=text.stopped_by,
        prompt_tokens=len(task.prompt),
        cached_tokens=watch.cached,
        prompt_tokens_per_second=(watch.done - watch.cached) / (first - times[0]),
        generated_tokens=len(drafted),
        # The first token is the prompt's doing.
        tokens_per_second=(len(drafted) - 1) / (times[-1] - first) if len(drafted) > 1 else 0.0,
        peak_memory_bytes=mx.get_peak_memory(),
        draft_tokens=_proposed(drafted, task),
        accepted_draft_tokens=sum(drafted),
        seed=task.request.seed,
    )
    yield Chunk(last.text + rest, last.tokens, ending)


def _describe(
    chosen: int, logprobs: mx.array, from_draft: bool, task: Task, tokenizer: Tokenizer
) -> Token:
    # On the GPU's stream this would wait for the next token, which is already under way.
    values = np.asarray(logprobs.astype(mx.float32, stream=mx.cpu))
    if math.isnan(values[chosen]):
        raise DistqError("The model's output is not finite. Check its weights with distq verify.")
    count = task.request.top_logprobs
    best = np.argpartition(-values, count)[:count].tolist() if count else []
    top = tuple(
        Candidate(other, tokenizer.decode([other]), float(values[other]))
        for other in sorted(best, key=lambda other: (-values[other], other))
        if values[other] > -math.inf
    )
    return Token(chosen, tokenizer.decode([chosen]), float(values[chosen]), from_draft, top)


def _proposed(drafted: list[bool], task: Task) -> int:
    """Drafts that were judged. Each round ends with a token of the model's own."""
    total = start = 0
    for position, from_draft in enumerate(drafted):
        if not from_draft:
            total += min(task.request.num_draft_tokens, task.max_tokens - start)
            start = position + 1
    return total + len(drafted) - start
