"""What work reports as it goes. The terminal display and the log are drawn from these."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Notice:
    """Something that the user should know, such as a fallback."""

    text: str


@dataclass(frozen=True)
class Info:
    """A fact about the job: its plan, its data."""

    text: str


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of a task are finished."""

    task: str
    done: int
    total: int


@dataclass(frozen=True)
class BlockDone:
    """A block's held-out loss after each stage, and the stage whose result was kept.

    coverage: by layer of experts, the calibration tokens that reached each expert.
    routing: the share of the source's choices of experts that the checkpoint makes too.
    """

    index: int
    losses: dict[str, float]
    kept: str
    coverage: dict[str, list[int]] = field(default_factory=dict)
    routing: float | None = None

    def __str__(self) -> str:
        stages = "  ".join(f"{stage} {loss:.3e}" for stage, loss in self.losses.items())
        return f"Block {self.index:>2}  held-out loss: {stages}  kept: {self.kept}"


@dataclass(frozen=True)
class Replayed:
    """A block came from the journal, and only the streams had to pass through it."""

    index: int
    size: str = ""


Event = Notice | Info | Progress | BlockDone | Replayed
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener for work that nobody watches."""


def labelled(name: str, report: Listener) -> Listener:
    """For one of a job's sizes, if that has a name."""

    def tell(event: Event) -> None:
        if isinstance(event, Replayed):
            event = Replayed(event.index, f"[{name}] ")
        if isinstance(event, Info | Notice):
            event = type(event)(f"[{name}] {event.text}")
        report(Info(f"[{name}] {event}") if isinstance(event, BlockDone) else event)

    return tell if name else report


def amount(count: float) -> str:
    """Bytes, as people read them."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1)):
        if count >= scale:
            return f"{count / scale:.{digits}f} {unit}"
    return f"{count / 1e3:.1f} kB"


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
