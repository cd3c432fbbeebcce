"""How long each round of training is, and when to check, so that a job ends on time."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from distq.training.course import Course

_LOT_SECONDS, _LONGEST_WAIT = 3600, 1200
_ROUND_STEPS, _FIRST_STEPS, _MOST_STEPS, _LOT_STEPS = 16, 4, 256, 1024
_WORK_PER_CHECK = 8


@dataclass(frozen=True)
class Until:
    """Training ends at whichever comes first. Without seconds, no choice depends on the clock."""

    seconds: float | None = None
    steps: int | None = None


@dataclass
class Clock:
    """On rank 0. began: as if all earlier runs had come just before this one.

    step, check, lot: the seconds that the last of each took, or is expected to.
    """

    until: Until
    began: float
    step: float
    round_seconds: float
    least_steps: int
    check: float = 0
    lot: float = 0
    steps_timed: int = 0
    checked_at: float = field(default_factory=lambda: time.monotonic())

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @contextlib.contextmanager
    def timing(self, what: str, count: int = 1) -> Iterator[None]:
        """what: step, check or lot."""
        start = time.monotonic()
        yield
        setattr(self, what, (time.monotonic() - start) / count)
        self.steps_timed += count * (what == "step")
        self.checked_at = time.monotonic() if what == "check" else self.checked_at

    def progress(self, course: Course) -> tuple[int, int]:
        """Done, and total: in seconds, or else in steps."""
        if self.until.seconds is None:
            return min(course.steps, (self.until.steps or 1) - 1), self.until.steps or 1
        return int(min(self.seconds, self.until.seconds - 1)), int(self.until.seconds)

    def steps_left(self, course: Course) -> int:
        """Those that leave time for a last check."""
        by_count = sys.maxsize if self.until.steps is None else self.until.steps - course.steps
        if self.until.seconds is None:
            return by_count
        return max(
            0, min(by_count, int((self.until.seconds - self.seconds - self.check) / self.step))
        )

    def round(self, course: Course) -> int:
        """Its steps. The first rounds are short, until a step's time is known."""
        if self.until.seconds is None:
            return min(_ROUND_STEPS, self._next_check(course) - course.steps)
        usual = min(max(int(self.round_seconds / self.step), self.least_steps), _MOST_STEPS)
        left = self.steps_left(course)
        left = max(left // 2, min(left, self.least_steps))  # in case the machine gets slower
        return min(usual, max(_FIRST_STEPS, 3 * self.steps_timed), left)

    def lot_steps(self, course: Course) -> int:
        """The steps that the next lot of text is for. 0 if drawing it would take their time."""
        if self.until.seconds is None:
            return min(self.steps_left(course), _LOT_STEPS)
        steps = min(self.steps_left(course), max(int(_LOT_SECONDS / self.step), 1), 4 * _LOT_STEPS)
        return steps * (steps * self.step > 4 * self.lot)

    def check_is_due(self, course: Course) -> bool:
        if course.steps == course.curve[-1].steps:
            return False
        if self.until.seconds is None:
            return course.steps in (self._halfway, self.until.steps)
        wait = max(_WORK_PER_CHECK * self.check, min(self.seconds / 4, _LONGEST_WAIT))
        is_soon_over = self.steps_left(course) * self.step < self.check
        return not self.steps_left(course) or (
            time.monotonic() - self.checked_at > wait and not is_soon_over
        )

    def ending(self, course: Course) -> str | None:
        """Why training is over, if it is."""
        if course.steps > course.curve[-1].steps:
            return None
        if self.until.seconds is None:
            if course.steps >= (self.until.steps or 0):
                return "its steps are done"
            # Most of a gain comes by the first check.
            is_in_vain = course.curve[-1].steps > course.best.steps
            return "the first half of its steps did not lower the KL" if is_in_vain else None
        return course.stall() or (None if self.steps_left(course) else "its time is up")

    @property
    def _halfway(self) -> int:
        return -(-(self.until.steps or 0) // 2)

    def _next_check(self, course: Course) -> int:
        return self._halfway if course.steps < self._halfway else self.until.steps or 0
