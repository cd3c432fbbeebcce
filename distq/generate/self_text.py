"""Sample calibration text from the source model: no download, and in the model's languages."""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from distq.backend import device
from distq.errors import DistqError
from distq.events import Listener, Progress, amount
from distq.generate.prompts import PLACEHOLDER, render
from distq.settings.generate import Request
from distq.sources.loading import Tokenizer
from distq.tracing.trees import arrays_of

_TOKENS_AT_ONCE = 2**15
_MOST_ROWS = 64
_CACHE_STEP = 256  # tokens by which mlx-lm's caches grow


def sample(
    model: nn.Module,
    tokenizer: Tokenizer,
    bos: int | None,
    shape: tuple[int, int],
    seed: Sequence[int],
    report: Listener,
) -> np.ndarray:
    """(count, length). Every other window opens a user turn, if the model has a chat template."""
    count, length = shape
    randoms = [np.random.default_rng([*seed, window]) for window in range(count)]
    chat = open_user_turn(tokenizer)[: length // 2]
    # Early ids are the commoner tokens in most vocabularies.
    ordinary = sorted(set(range(tokenizer.vocab_size // 4)) - set(tokenizer.all_special_ids))
    openings = [
        chat if chat and window % 2 else [*([] if bos is None else [bos]), random.choice(ordinary)]
        for window, random in enumerate(randoms)
    ]
    windows = np.zeros((count, length), np.int32)
    rows = min(max(1, min(_MOST_ROWS, _TOKENS_AT_ONCE // length)), _rows_that_fit(model, length))
    starts = range(0, count, rows)
    for number, start in enumerate(starts):
        batch = slice(start, start + rows)
        for position, column in enumerate(_columns(model, openings[batch], randoms[batch], length)):
            windows[batch, position] = column
            report(Progress("Sampling text", number * length + position + 1, len(starts) * length))
    return windows


def _rows_that_fit(model: nn.Module, length: int) -> int:
    """By the shapes of one window's cache and logits. Nothing is evaluated."""
    cache = make_prompt_cache(model)
    logits, steps = model(mx.zeros((1, 1), mx.int32), cache=cache), -(-length // _CACHE_STEP)
    arrays = arrays_of([layer.state for layer in cache])
    # Keys and values grow with the tokens, and a recurrence's state does not.
    held = sum(a.nbytes * (steps if a.shape[2:3] == (_CACHE_STEP,) else 1) for a in arrays)
    # A cache is copied as it grows, and sampling keeps the logits several times.
    needed, room = 2 * held + 32 * logits.shape[-1], device.room()
    if needed > room:
        raise DistqError(
            f"Beside the source, sampling one window takes {amount(needed)}, and rank 0 has "
            f"{amount(max(room, 0))} left. Give --data a file or a dataset, or raise --max-memory."
        )
    return max(1, int(0.8 * room) // needed)


def _columns(
    model: nn.Module,
    openings: list[list[int]],
    randoms: list[np.random.Generator],
    length: int,
) -> Iterator[np.ndarray]:
    """Each position's tokens: a row follows its opening, and is then sampled at temperature 1."""
    cache = make_prompt_cache(model)
    column = np.array([opening[0] for opening in openings], np.int32)
    yield column
    for position in range(1, length):
        logits = np.array(model(mx.array(column)[:, None], cache=cache)[:, -1].astype(mx.float32))
        mass = np.exp(logits - logits.max(-1, keepdims=True)).cumsum(-1, dtype=np.float64)
        if not np.isfinite(mass[:, -1]).all():
            raise DistqError("The source model's output is not finite. Check its weights.")
        column = np.array(
            [
                opening[position]
                if position < len(opening)
                else np.searchsorted(row, random.random() * row[-1])
                for opening, random, row in zip(openings, randoms, mass, strict=True)
            ],
            np.int32,
        )
        yield column


def open_user_turn(tokenizer: Tokenizer) -> list[int]:
    if not tokenizer.has_chat_template:
        return []
    request = Request(PLACEHOLDER)
    chat = render(tokenizer, request, request.messages, remedy="Repair it, or give --data a file.")
    return list(tokenizer.encode(chat.partition(PLACEHOLDER)[0], add_special_tokens=False))
