"""Perplexity, KL and agreement from two models' logits, and what they mean in plain words."""

import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.models.streams import Stream

# (greatest mean KL in nats, verdict, what it means)
VERDICTS = (
    (0.02, "excellent", "hard to tell from the source"),
    (0.15, "good", "a small loss"),
    (0.5, "degraded", "usable, with a loss that you will notice"),
    (2.0, "poor", "much worse than the source; try more bits or a stronger preset"),
    (math.inf, "ruined", "do not use it; try more bits or a stronger preset"),
)
_POSITIONS_AT_ONCE = 128


@dataclass(frozen=True)
class Quality:
    """kl: the mean of KL(source ‖ checkpoint) per token, in nats."""

    perplexity: float
    source_perplexity: float
    kl: float
    top1_agreement: float
    scored_tokens: int
    verdict: str

    @property
    def exit_status(self) -> int:
        """A script must not take a ruined model for a success either."""
        return 3 if self.verdict == "ruined" else 0


def verdict_for(kl: float) -> str:
    return next((verdict for limit, verdict, _ in VERDICTS if kl <= limit), VERDICTS[-1][1])


def meaning_of(verdict: str) -> str:
    return next(meaning for _, name, meaning in VERDICTS if name == verdict)


def measure(source: Stream, quantized: Stream, windows: np.ndarray, cluster: Cluster) -> Quality:
    """Score two streams that have passed every block, on each token of `windows` but the first."""

    def of_window(window: int) -> dict[str, mx.array]:
        wanted, sums = windows[window, 1:], np.zeros(5)
        teacher, student = (
            np.concatenate(list(stream.logit_chunks(window))) for stream in (source, quantized)
        )
        for start in range(0, len(wanted), _POSITIONS_AT_ONCE):
            span = slice(start, min(start + _POSITIONS_AT_ONCE, len(wanted)))
            sums += _sums(teacher[span], student[span], wanted[span])
        return {"sums": mx.array(sums.astype(np.float32))}

    totals = cluster.all_sum(map(of_window, source.tokens))["sums"]
    tokens, *means = np.asarray(totals, np.float64)
    student_nll, teacher_nll, kl, agreement = np.array(means) / tokens
    with np.errstate(over="ignore"):
        perplexities = float(np.exp(student_nll)), float(np.exp(teacher_nll))
    return Quality(*perplexities, float(kl), float(agreement), int(tokens), verdict_for(kl))


def _sums(teacher: np.ndarray, student: np.ndarray, wanted: np.ndarray) -> list[float]:
    p, q = _log_softmax(teacher), _log_softmax(student)
    positions = np.arange(len(wanted))
    return [
        len(wanted),
        -q[positions, wanted].sum(),
        -p[positions, wanted].sum(),
        (np.exp(p) * (p - q)).sum(),
        (p.argmax(-1) == q.argmax(-1)).sum(),
    ]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a broken model's NaN becomes a "ruined" verdict
        shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
