"""Perplexity, KL and agreement from two models' logits, and what they mean in plain words."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distq.calibration.turns import Turns
from distq.evaluate.replies import Replies, counted
from distq.evaluate.scores import Scores

# (greatest mean KL in nats, verdict, what it means)
VERDICTS = (
    (0.02, "excellent", "hard to tell from the source"),
    (0.15, "good", "a small loss"),
    (0.5, "degraded", "usable, with a loss that you will notice"),
    (2.0, "poor", "much worse than the source; try more bits or a stronger preset"),
    (math.inf, "ruined", "do not use it; try more bits or a stronger preset"),
)
# The least share of the source's right replies for each verdict but the last two. A tenth lost must
# not pass as good, on as few as fifty replies.
_STILL_RIGHT = (0.99, 0.96, 0.75)
ENOUGH_TOKENS, _ENOUGH_REPLIES, _FEWEST_RIGHT = 2000, 30, 5
UNRATED = "unrated"
KL_EDGES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


@dataclass(frozen=True)
class Quality:
    """A figure that was not measured is NaN: there was no source, or the record predates it.

    kl: the mean of KL(source ‖ checkpoint) per token, in nats.
    kl_histogram: the tokens below, between and above `KL_EDGES`.
    perplexity_error: one standard error, which takes the tokens to be independent.
    top5_agreement: how often the source's likeliest token is among the checkpoint's first five.
    kl_by_text: the mean KL on each kind of text, if there were several.
    replies: None without chats. In a window that has any, all figures are of the replies' tokens.
    """

    perplexity: float
    source_perplexity: float
    kl: float
    top1_agreement: float
    scored_tokens: int
    verdict: str
    perplexity_error: float = math.nan
    source_perplexity_error: float = math.nan
    kl_median: float = math.nan
    kl_p99: float = math.nan
    kl_max: float = math.nan
    top5_agreement: float = math.nan
    kl_histogram: list[int] = field(default_factory=list)
    kl_by_text: dict[str, float] = field(default_factory=dict)
    replies: Replies | None = None

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Quality":
        figures: dict[str, Any] = {k: math.nan if v is None else v for k, v in stored.items()}
        figures["replies"] = stored.get("replies") and Replies(**stored["replies"])
        return Quality(**figures)

    @property
    def perplexity_ratio(self) -> float:
        return self.perplexity / self.source_perplexity


def verdict_for(kl: float) -> str:
    return next((verdict for limit, verdict, _ in VERDICTS if kl <= limit), VERDICTS[-1][1])


def worst_verdict(kls: Sequence[float], replies: Replies | None) -> str:
    """Of the KL on all text and on each kind, and of the replies that are still right."""
    names = [name for _, name, _ in VERDICTS]
    places = [names.index(verdict_for(kl)) for kl in kls]
    if replies and replies.right >= _FEWEST_RIGHT:
        places.append(sum(replies.still_right / replies.right < least for least in _STILL_RIGHT))
    return names[max(places)]


def verdict_line(quality: Quality, failures: list[str]) -> str:
    meanings = {name: meaning for _, name, meaning in VERDICTS}
    meaning = meanings.get(quality.verdict, "without a source, the loss is unknown")
    if failures and quality.verdict != VERDICTS[-1][1]:
        return f"FAILED: it did not pass every check, and is otherwise {quality.verdict}"
    return f"{quality.verdict.upper()}: {meaning}"


def too_few_tokens(quality: Quality) -> str | None:
    replies = quality.replies.count if quality.replies else 0
    if quality.scored_tokens >= ENOUGH_TOKENS or replies >= _ENOUGH_REPLIES:
        return None
    return (
        f"Only {quality.scored_tokens:,} tokens were scored, which is too few to tell near results "
        f"apart. Score {ENOUGH_TOKENS:,} or more, with distq verify --data FILE --num-samples N."
    )


def verdict_to_publish(quality: Quality) -> str | None:
    """The verdict for a card. From too few tokens, only "ruined" is given."""
    return (
        None if too_few_tokens(quality) and quality.verdict != VERDICTS[-1][1] else quality.verdict
    )


@np.errstate(all="ignore")
def summarize(scores: Scores, kinds: Sequence[str] = (), turns: Turns | None = None) -> Quality:
    """kinds: of each window's text. turns: the model's, if it chats."""
    replies = counted(scores, turns) if turns else None
    if turns:
        scores = Scores(
            [one[turns.judged(one["token"])] for one in scores.windows], scores.compared
        )
    by_text = defaultdict[str, list[np.ndarray]](list)
    for kind, window in zip(kinds if scores.compared else (), scores.windows, strict=False):
        by_text[kind].append(window["kl"])
    perplexity, error = _perplexity(scores.joined("loss"))
    source_perplexity, source_error = _perplexity(scores.joined("source_loss"))
    kl, ahead = scores.joined("kl"), scores.joined("ahead")
    kls = {kind: float(np.concatenate(own).mean()) for kind, own in sorted(by_text.items())}
    verdict = worst_verdict([kl.mean(), *kls.values()], replies) if scores.compared else UNRATED
    bins = np.digitize(kl[np.isfinite(kl)], KL_EDGES)
    return Quality(
        perplexity=perplexity,
        source_perplexity=source_perplexity,
        kl=float(kl.mean()),
        top1_agreement=_share_below(ahead, 1),
        scored_tokens=len(kl),
        verdict=verdict if math.isfinite(perplexity) else verdict_for(math.inf),
        perplexity_error=error,
        source_perplexity_error=source_error,
        kl_median=float(np.median(kl)),
        kl_p99=float(np.quantile(kl, 0.99)),
        kl_max=float(kl.max()),
        top5_agreement=_share_below(ahead, 5),
        kl_histogram=np.bincount(bins, minlength=len(KL_EDGES) + 1).tolist() if len(bins) else [],
        kl_by_text=kls,
        replies=replies,
    )


def _perplexity(losses: np.ndarray) -> tuple[float, float]:
    """With its standard error: that of the mean loss, times the slope of exp."""
    perplexity = float(np.exp(losses.mean()))
    return perplexity, perplexity * float(losses.std()) / math.sqrt(max(len(losses) - 1, 1))


def _share_below(places: np.ndarray, limit: int) -> float:
    return math.nan if np.isnan(places).any() else float((places < limit).mean())
