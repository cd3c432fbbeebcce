"""How far training has come, what counts as a gain, and when more time has stopped paying."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from distq.calibration.turns import Turns
from distq.evaluate.scores import Scores

_TOKENS_THAT_ARE_ALIKE = 64  # so many in a row count as one draw
_STANDARD_ERRORS, _WORTHWHILE, _NEGLIGIBLE_KL = 2, 0.01, 0.002
_CHECKS_TO_WAIT, _STEPS_TO_WAIT = 3, 200


@dataclass(frozen=True)
class Point:
    """A check on held-out text. kept: the checkpoint had these weights from then on."""

    seconds: float
    steps: int
    tokens: int
    kl: float
    kept: bool


@dataclass(frozen=True)
class Course:
    """pace: times the usual rates. saves: how often the weights were journaled.

    lots: of text drawn so far. taken: the windows of the last that are used up.
    lost: the tokens trained on before a pass replaced the weights.
    """

    pace: float
    seconds: float = 0
    steps: int = 0
    tokens: int = 0
    saves: int = 0
    lots: int = 0
    taken: int = 0
    lost: int = 0
    curve: list[Point] = field(default_factory=list)

    @property
    def best(self) -> Point:
        return [point for point in self.curve if point.kept][-1]

    @property
    def has_nothing_to_gain(self) -> bool:
        return self.best.kl < _NEGLIGIBLE_KL

    def after(self, steps: int, windows: np.ndarray, seconds: float) -> "Course":
        """After one more round."""
        return replace(
            self,
            seconds=seconds,
            steps=self.steps + steps,
            tokens=self.tokens + windows.size,
            saves=self.saves + 1,
            taken=self.taken + len(windows),
        )

    def checked(self, kl: float, kept: bool) -> "Course":
        """A KL that has risen shows that the steps are too long."""
        has_risen = bool(self.curve) and not kl <= self.curve[-1].kl
        point = Point(round(self.seconds, 1), self.steps, self.tokens, kl, kept)
        return replace(self, curve=[*self.curve, point], pace=self.pace / (2 if has_risen else 1))

    def stall(self) -> str | None:
        """Why to stop, if the later half of the training has gained next to nothing."""
        if self.has_nothing_to_gain:
            return f"a KL under {_NEGLIGIBLE_KL} leaves next to nothing to gain"
        if not math.isfinite(self.curve[-1].kl):
            return "training gave values that are not finite"
        bar = self.best.kl * (1 + _WORTHWHILE)
        reached = next(point for point in self.curve if point.kept and point.kl <= bar)
        since = [point for point in self.curve if point.steps > reached.steps]
        if len(since) < _CHECKS_TO_WAIT or self.steps < max(2 * reached.steps, _STEPS_TO_WAIT):
            return None
        return (
            f"more time has stopped paying: the last {self.tokens - reached.tokens:,} tokens took "
            f"under {_WORTHWHILE:.0%} off the KL"
        )


def is_better(
    new: Scores, old: Scores, judged: int, kinds: list[str], turns: Turns | None = None
) -> bool:
    """Whether KL has fallen by more than its noise, and on no kind of text has risen.

    judged: the first so many windows must show the gain. kinds: of each window's text.
    """
    pairs = zip(new.windows, old.windows, strict=True)
    changes = [(ours["kl"] - theirs["kl"]).astype(np.float64) for ours, theirs in pairs]
    if turns:
        masks = (turns.judged(one["token"]) for one in new.windows)
        changes = [change[mask] for change, mask in zip(changes, masks, strict=True)]
    tokens = np.concatenate(changes[:judged])
    count = min(len(tokens), max(2 * judged, len(tokens) // _TOKENS_THAT_ARE_ALIKE))
    draws = np.array([piece.mean() for piece in np.array_split(tokens, count)])
    noise = draws.std() / math.sqrt(max(len(draws) - 1, 1))
    by_kind = (
        np.concatenate([c for c, own in zip(changes, kinds, strict=True) if own == kind]).mean()
        for kind in set(kinds)
    )
    return bool(draws.mean() < -_STANDARD_ERRORS * noise and all(kl <= 0 for kl in by_kind))
