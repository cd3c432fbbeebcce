"""Seconds by stage, for the run log. A stage inside another counts only as the inner one."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

_seconds: dict[str, float] = defaultdict(float)
_stage, _since = "other", time.perf_counter()


@contextlib.contextmanager
def timed(stage: str) -> Iterator[None]:
    outer = _switch(stage)
    try:
        yield
    finally:
        _switch(outer)


def spent(stages: Iterable[str]) -> float:
    """In these, since the last `take`."""
    return sum(_seconds.get(stage, 0) for stage in stages)


def take() -> dict[str, float]:
    """What has been counted since the last call."""
    _switch(_stage)
    return {stage: round(_seconds.pop(stage), 3) for stage in list(_seconds)}


def _switch(stage: str) -> str:
    global _stage, _since
    now, left = time.perf_counter(), _stage
    _seconds[left] += now - _since
    _stage, _since = stage, now
    return left
