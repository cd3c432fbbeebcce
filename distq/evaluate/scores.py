"""What a checkpoint and its source make of each token."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distq.cluster import Cluster
from distq.events import Listener, Progress, ignore
from distq.tracing.streams import Stream

# Figures that need a source are NaN without one. A choice is a model's likeliest token, and
# `ahead` counts the tokens that the checkpoint prefers to the source's choice.
_TOKEN = np.dtype(
    [
        *((name, np.float32) for name in ("loss", "source_loss", "kl", "ahead")),
        *((name, np.int32) for name in ("token", "choice", "source_choice")),
    ]
)


@dataclass(frozen=True)
class Scores:
    """windows: in order, a `_TOKEN` for each token but the first. compared: with a source."""

    windows: list[np.ndarray]
    compared: bool

    def joined(self, field: str) -> np.ndarray:
        return np.concatenate([window[field] for window in self.windows], dtype=np.float64)


def score(
    source: Stream | None,
    quantized: Stream,
    windows: np.ndarray,
    cluster: Cluster,
    report: Listener = ignore,
) -> Scores:
    """The streams have passed every block, with or without each window's last token.

    Every rank gets every token's figures, so nothing drawn from them depends on the rank count.
    """
    mine: dict[int, np.ndarray] = {}
    owned = list((source or quantized).tokens)
    for window in owned:
        report(Progress("Scoring", len(mine), len(owned)))
        wanted = windows[window, 1:]
        teacher = itertools.repeat(None) if source is None else logit_rows(source, window)
        rows = zip(wanted[wanted >= 0], logit_rows(quantized, window), teacher, strict=False)
        with np.errstate(all="ignore"):  # a broken model's NaN becomes a "ruined" verdict
            mine[window] = np.array([_of_token(*row) for row in rows], _TOKEN)
    report(Progress("Scoring", len(owned), len(owned)))
    everyone = {
        window: found for part in cluster.all_gather(mine) for window, found in part.items()
    }
    return Scores([everyone[window] for window in sorted(everyone)], source is not None)


def logit_rows(stream: Stream, window: int) -> Iterator[np.ndarray]:
    """(vocabulary,) for each position. One row stays in the cache while it is worked on."""
    return itertools.chain.from_iterable(stream.logit_chunks(window))


def _of_token(token: int, student: np.ndarray, teacher: np.ndarray | None) -> tuple[float, ...]:
    q = _log_softmax(student)
    if teacher is None:
        return -q[token], np.nan, np.nan, np.nan, token, int(q.argmax()), -1
    p = _log_softmax(teacher)
    kl = np.maximum((np.exp(p) * (p - q)).sum(), 0)  # rounding can leave it just below
    best = int(p.argmax())
    ahead = np.count_nonzero(q[:best] >= q[best]) + np.count_nonzero(q[best:] > q[best])
    place = float(ahead) if np.isfinite(kl) else np.nan
    return -q[token], -p[token], kl, place, token, int(q.argmax()), best


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
