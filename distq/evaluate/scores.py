"""What a checkpoint and its source make of each token."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from distq.backend import compute
from distq.cluster import Cluster
from distq.evaluate.gguf import Gguf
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
_FIGURES = ("loss", "choice", "source_loss", "source_choice", "kl", "ahead")


@dataclass(frozen=True)
class Scores:
    """windows: in order, a `_TOKEN` for each token but the first. compared: with a source."""

    windows: list[np.ndarray]
    compared: bool

    def joined(self, field: str) -> np.ndarray:
        return np.concatenate([window[field] for window in self.windows], dtype=np.float64)


def score(
    source: Stream | None,
    quantized: Stream | Gguf,
    windows: np.ndarray,
    cluster: Cluster,
    report: Listener = ignore,
) -> Scores:
    """The streams have passed every block, with or without each window's last token.

    Every rank gets every token's figures, so nothing drawn from them depends on the rank count.
    """
    mine: dict[int, np.ndarray] = {}
    owned = source or quantized
    assert not isinstance(owned, Gguf)
    for batch in owned.batches:
        report(Progress("Scoring", len(mine), len(owned.tokens)))
        wanted = windows[list(batch), 1:]
        wanted = wanted[:, wanted[0] >= 0]
        found = np.zeros(wanted.shape, _TOKEN)
        found[:] = *[np.nan] * 4, 0, 0, -1
        for run in quantized.position_runs(batch):
            if (run := slice(run.start, min(run.stop, wanted.shape[1]))).start < run.stop:
                logits = (one.logits(batch, run) for one in (quantized, source) if one)
                figures = compute.by_rows(
                    _figures, *logits, mx.array(wanted[:, run].reshape(-1, 1))
                )
                mx.eval(figures)
                for name, figure in zip(_FIGURES, figures, strict=False):
                    found[name][:, run] = np.asarray(figure).reshape(len(batch), -1)
        found["token"] = wanted
        mine |= zip(batch, found, strict=True)
    report(Progress("Scoring", len(mine), len(mine)))
    everyone = {
        window: found for part in cluster.all_gather(mine) for window, found in part.items()
    }
    return Scores([everyone[window] for window in sorted(everyone)], source is not None)


def _figures(xp: Any, student: Any, *others: Any) -> list[Any]:
    """`_FIGURES` by token. others: the source's logits, if there are any, and the next tokens."""
    q, tokens = compute.log_softmax(xp, student), others[-1]
    figures = [-xp.take_along_axis(q, tokens, -1), q.argmax(-1)]
    if len(others) == 1:
        return figures
    p = compute.log_softmax(xp, others[0])
    kl = xp.maximum((xp.exp(p) * (p - q)).sum(-1), 0)  # rounding can leave it just below
    best = p.argmax(-1)[:, None]
    bar = xp.take_along_axis(q, best, -1)
    ahead = ((q > bar) | ((q == bar) & (xp.arange(q.shape[1]) < best))).sum(-1)
    # A broken model's NaN becomes a "ruined" verdict.
    return [*figures, -xp.take_along_axis(p, tokens, -1), best, kl, ahead + 0 * kl]
