"""How far training has come, what counts as a gain, and when more time has stopped paying."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from distq.calibration.turns import Turns
from distq.evaluate.quality import Quality
from distq.evaluate.scores import Scores

_TOKENS_THAT_ARE_ALIKE = 64  # so many in a row count as one draw
_STANDARD_ERRORS, _WORTHWHILE, _NEGLIGIBLE_KL = 2, 0.01, 0.002
_CHECKS_TO_WAIT, _STEPS_TO_WAIT = 3, 200


@dataclass(frozen=True)
class Point:
    """A check on held-out text. kept: the checkpoint had these weights from then on.

    kl_by_text: on each kind of text, if there are several.
    """

    seconds: float
    steps: int
    tokens: int
    kl: float
    kept: bool
    kl_by_text: dict[str, float] = field(default_factory=dict)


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
    def untrained(self) -> Point:
        """The check of today's codes, before any training of theirs."""
        return [point for point in self.curve if point.kept and point.tokens <= self.lost][-1]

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

    def checked(self, quality: Quality, kept: bool) -> "Course":
        """A KL that has risen shows that the steps are too long."""
        has_risen = bool(self.curve) and not quality.kl <= self.curve[-1].kl
        when = round(self.seconds, 1), self.steps, self.tokens
        point = Point(*when, quality.kl, kept, quality.kl_by_text)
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
        *earlier, last = (point.kl for point in self.curve)
        if last * (1 + _WORTHWHILE) < min(earlier):  # a gain that may yet outgrow its noise
            return None
        return (
            f"more time has stopped paying: the last {self.tokens - reached.tokens:,} tokens took "
            f"under {_WORTHWHILE:.0%} off the KL of the checkpoint"
        )


def objection(
    new: Scores,
    old: Scores,
    judged: int,
    kinds: list[str],
    ceilings: Mapping[str, float],
    turns: Turns | None = None,
) -> str | None:
    """Why not to keep the new weights. None if KL has fallen beyond noise, at no kind's cost.

    judged: the first so many windows must show the gain. kinds: of each window's text.
    ceilings: by kind, a KL up to which it may rise within its noise. A kind has few windows, so
    without that one lucky score would bar all later gains.
    """
    masks = [turns.judged(one["token"]) if turns else slice(None) for one in new.windows]
    ours, theirs = (
        [
            one["kl"][mask].astype(np.float64)
            for one, mask in zip(scores.windows, masks, strict=True)
        ]
        for scores in (new, old)
    )
    changes = [one - other for one, other in zip(ours, theirs, strict=True)]
    change, noise = _mean_and_noise(changes[:judged])
    if not change < -noise:
        return "the gain is within its noise" if change < 0 else "no gain"
    for kind in sorted(set(kinds)):
        own = [number for number, one in enumerate(kinds) if one == kind]
        change, noise = _mean_and_noise([changes[number] for number in own])
        kl = np.concatenate([ours[number] for number in own]).mean()
        if not (change <= 0 or (change <= noise and kl <= ceilings.get(kind, 0))):
            return f"KL on {kind} has risen by {change / (kl - change):.1%}"
    return None


def _mean_and_noise(windows: list[np.ndarray]) -> tuple[float, float]:
    tokens = np.concatenate(windows)
    count = min(len(tokens), max(2 * len(windows), len(tokens) // _TOKENS_THAT_ARE_ALIKE))
    draws = np.array([piece.mean() for piece in np.array_split(tokens, count)])
    return tokens.mean(), _STANDARD_ERRORS * draws.std() / math.sqrt(max(len(draws) - 1, 1))
