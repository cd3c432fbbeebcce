"""The runs of text on which a checkpoint strays furthest from its source."""

from dataclasses import dataclass

import numpy as np

from distq.evaluate.scores import Scores
from distq.sources.tokenizer import Tokenizer

_COUNT, _TOKENS, _LEAD_IN = 5, 24, 12
_PART_OF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Span:
    """A token, or the few that make up a character, with their greatest KL."""

    text: str
    kl: float


@dataclass(frozen=True)
class Passage:
    """worst: the piece with the greatest KL. The choices are each model's likeliest token there."""

    window: int
    kl: float
    pieces: list[Span]
    worst: int
    source_choice: str
    choice: str


def most_changed(scores: Scores, windows: np.ndarray, tokenizer: Tokenizer) -> list[Passage]:
    """The worst first. No two share a token."""
    whole = [np.insert(scored, 0, np.zeros(1, scored.dtype)) for scored in scores.windows]
    for scored, tokens in zip(whole, windows, strict=True):
        scored["token"][0] = tokens[0]  # nothing predicts it, but the reader needs it
    left = [np.nan_to_num(scored["kl"].astype(np.float64), posinf=0) for scored in whole]
    passages = []
    for _ in range(_COUNT):
        runs = [_worst_run(kl) for kl in left]
        window = max(range(len(runs)), key=lambda index: runs[index][0])
        total, start = runs[window]
        if total <= 0:
            break
        span = slice(max(start - _LEAD_IN, 0), start + _TOKENS)
        passages.append(_passage(window, whole[window][span], tokenizer))
        # A later run must start far enough on for its lead-in to be clear of this one too.
        left[window][span.start : span.stop + _LEAD_IN] = -np.inf
    return sorted(passages, key=lambda passage: -passage.kl)


def _worst_run(kl: np.ndarray) -> tuple[float, int]:
    """The middle counts more, so that a lone spike has text on both sides."""
    totals = np.convolve(kl, 1 + np.hanning(min(_TOKENS, len(kl))), "valid")
    return float(totals.max()), int(totals.argmax())


def _passage(window: int, scored: np.ndarray, tokenizer: Tokenizer) -> Passage:
    def decode(tokens: np.ndarray) -> str:
        return str(tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False))

    kl = np.nan_to_num(scored["kl"], posinf=0)
    pieces: list[Span] = []
    shown, first = "", 0
    # Prefixes are decoded, not tokens: alone, a token may lose its space or be half a character.
    for stop in range(1, len(scored) + 1):
        text = decode(scored["token"][:stop]).strip(_PART_OF_A_CHARACTER)
        if len(text) > len(shown) or stop == len(scored):
            pieces.append(Span(text[len(shown) :], float(kl[first:stop].max())))
            shown, first = text, stop
    worst = max(range(len(pieces)), key=lambda index: pieces[index].kl)
    choices = (decode(scored[name][[kl.argmax()]]) for name in ("source_choice", "choice"))
    return Passage(window, float(kl.mean()), pieces, worst, *choices)
