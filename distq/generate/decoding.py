"""From a prompt to tokens, on mlx-lm's two loops: plain, and with a draft model."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step, speculative_generate_step

from distq.generate.caches import UNKNOWN, Cache, quantizing
from distq.settings.generate import Request

Processor = Callable[[mx.array, mx.array], mx.array]
# A token, the log-probabilities that it was chosen from, and whether it was drafted.
Steps = Generator[tuple[int, mx.array, bool], None, None]


class Cancelled(Exception):
    """Raised by `Task.progress`, to leave the prompt unfinished."""


@dataclass(frozen=True)
class Task:
    """A request that has passed its checks.

    processors: are given the prompt's known tokens, followed by the answer so far.
    progress: is told how many tokens of the prompt are done.
    """

    request: Request
    prompt: list[int]
    max_tokens: int
    sampler: Callable[[mx.array], mx.array]
    processors: list[Processor]
    progress: Callable[[int], None]


def identified(tokens: list[int]) -> list[int]:
    return [token for token in tokens if token != UNKNOWN]


def seeded(sampler: Callable[[mx.array], mx.array], seed: int) -> Callable[[mx.array], mx.array]:
    """mlx-lm's samplers draw from MLX's one sequence, so each draw first sets that to ours."""
    key = [0, seed]

    def sample(logprobs: mx.array) -> mx.array:
        mx.random.seed(key[0] << 32 | key[1])
        # On the CPU, so as not to wait for the token that the GPU is working on.
        key[:] = np.asarray(mx.random.split(mx.array(key, mx.uint32), stream=mx.cpu))[0].tolist()
        return sampler(logprobs)

    return sample


def take_in(cache: Cache, tokens: list[int], task: Task, counts: bool = True) -> None:
    """Read the prompt into the caches. mlx-lm's loop for drafts would report no progress."""
    cache.keep_shared(tokens, task.request)
    task.progress(len(cache.tokens) if counts else 0)
    for held in cache.fill(tokens, task.request):
        task.progress(held if counts else 0)


def decode(task: Task, cache: Cache, draft: Cache | None) -> Steps:
    """Yield the answer's tokens. However it ends, the caches record which tokens they hold."""
    prompt, request = task.prompt, task.request
    take_in(cache, prompt[:-1], task)
    earlier = mx.array(identified(prompt[:-1]), mx.uint32)

    def process(history: mx.array, logits: mx.array) -> mx.array:
        history = mx.concatenate([earlier, history])
        for processor in task.processors:
            logits = processor(history, logits)
        return logits

    last = mx.array(prompt[-1:], mx.uint32)
    options: dict[str, Any] = quantizing(request) | {
        "max_tokens": task.max_tokens,
        "sampler": task.sampler,
        "logits_processors": [process] if task.processors else None,
    }
    if draft is None:
        steps = generate_step(last, cache.model, prompt_cache=cache.layers, **options)
    else:
        take_in(draft, identified(prompt[:-1]), task, counts=False)
        steps = speculative_generate_step(
            last,
            cache.model,
            draft.model,
            prompt_cache=cache.layers + draft.layers,
            num_draft_tokens=request.num_draft_tokens,
            **options,
        )
    answer = []
    try:
        with contextlib.closing(steps):
            for token, logprobs, *drafted in steps:
                answer.append(token)
                yield token, logprobs, any(drafted)
    finally:
        if draft is None:
            cache.tokens = prompt + answer
        else:
            # That loop quantizes into lists of its own, which leaves ours with rejected drafts.
            certain = (prompt + ([] if request.kv_bits else answer))[:-1]
            cache.cut_to(certain)
            draft.cut_to(identified(certain))
