"""Seconds by stage. A stage inside another counts only as the inner one."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._stage, self._since = "other", time.perf_counter()

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        outer = self._switch(stage)
        try:
            yield
        finally:
            self._switch(outer)

    def read(self) -> dict[str, float]:
        self._switch(self._stage)
        return {stage: round(seconds, 3) for stage, seconds in self._seconds.items()}

    def _switch(self, stage: str) -> str:
        now, left = time.perf_counter(), self._stage
        self._seconds[left] += now - self._since
        self._stage, self._since = stage, now
        return left
