"""How often a checkpoint would reply as its source does.

Both models read each held-out reply. If their likeliest tokens agree all along it, and are the
reply's own, both would write it word for word.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distq.calibration.turns import Turns
from distq.evaluate.scores import Scores
from distq.sources.tokenizer import Tokenizer

_SHOWN, _PROMPT_TOKENS = 5, 80


@dataclass(frozen=True)
class Replies:
    """Counts. same: both models have the same likeliest token all along the reply.

    right: the source would write the reply word for word. still_right: the checkpoint would too.
    """

    count: int
    same: int
    right: int
    still_right: int


@dataclass(frozen=True)
class Difference:
    """shared: the reply up to where the two models part, with each one's next token."""

    prompt: str
    shared: str
    source_choice: str
    choice: str


def counted(scores: Scores, turns: Turns) -> Replies | None:
    replies = [window[own] for window, own in _whole(scores, turns)]
    same = np.array([(one["choice"] == one["source_choice"]).all() for one in replies], bool)
    right = np.array([(one["token"] == one["source_choice"]).all() for one in replies], bool)
    counts = (int(flags.sum()) for flags in (same, right, same & right))
    return Replies(len(replies), *counts) if replies else None


def differences(scores: Scores, turns: Turns, tokenizer: Tokenizer) -> list[Difference]:
    """The first few, and first of all those that the source had right."""
    found = []
    for window, own in _whole(scores, turns):
        reply = window[own]
        if len(places := np.flatnonzero(reply["choice"] != reply["source_choice"])):
            prompt = window["token"][max(own.start - _PROMPT_TOKENS, 0) : own.start]
            choices = (reply[name][places[:1]] for name in ("source_choice", "choice"))
            parts = prompt, reply["token"][: places[0]], *choices
            found.append(((reply["token"] != reply["source_choice"]).any(), parts))
    return [
        Difference(*(str(tokenizer.decode(tokens.tolist())) for tokens in parts))
        for _, parts in sorted(found, key=lambda one: one[0])[:_SHOWN]
    ]


def _whole(scores: Scores, turns: Turns) -> Iterator[tuple[np.ndarray, slice]]:
    for window in scores.windows if scores.compared else ():
        for own in turns.replies(window["token"]):
            if window["token"][own.stop - 1] in turns.endings:
                yield window, own
