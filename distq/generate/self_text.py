"""Sample calibration text from the source model: no download, and in the model's languages."""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from distq.errors import DistqError
from distq.events import Listener, Progress
from distq.generate.prompts import PLACEHOLDER, render
from distq.settings.generate import Request
from distq.sources.loading import Tokenizer

_TOKENS_AT_ONCE = 2**15  # bounds the KV cache
_MOST_ROWS = 64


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
    chat = _open_user_turn(tokenizer)[: length // 2]
    # Early ids are the commoner tokens in most vocabularies.
    ordinary = sorted(set(range(tokenizer.vocab_size // 4)) - set(tokenizer.all_special_ids))
    openings = [
        chat if chat and window % 2 else [*([] if bos is None else [bos]), random.choice(ordinary)]
        for window, random in enumerate(randoms)
    ]
    windows = np.zeros((count, length), np.int32)
    rows = max(1, min(_MOST_ROWS, _TOKENS_AT_ONCE // length))
    starts = range(0, count, rows)
    for number, start in enumerate(starts):
        batch = slice(start, start + rows)
        for position, column in enumerate(_columns(model, openings[batch], randoms[batch], length)):
            windows[batch, position] = column
            report(Progress("Sampling text", number * length + position + 1, len(starts) * length))
    return windows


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


def _open_user_turn(tokenizer: Tokenizer) -> list[int]:
    if not tokenizer.has_chat_template:
        return []
    request = Request(PLACEHOLDER)
    chat = render(tokenizer, request, request.messages, remedy="Repair it, or give --data a file.")
    return list(tokenizer.encode(chat.partition(PLACEHOLDER)[0], add_special_tokens=False))
