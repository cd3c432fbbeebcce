"""Where in a checkpoint the error arises: the embeddings, a block, or the head."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from distq.backend import compute
from distq.cluster import Cluster
from distq.tracing.streams import Stream
from distq.tracing.trees import hidden

# Parts at one precision lie within a few times the median. Below the floor, nothing matters.
_STANDS_OUT, _FLOOR = 8, 1e-3


@dataclass(frozen=True)
class PartError:
    """Relative squared errors, averaged over tokens.

    own: with this part alone taken from the checkpoint. A block's is relative to what the
    source's block adds to the hidden state, which keeps deep and shallow blocks comparable.
    accumulated: with all before it taken from the checkpoint too, relative to the part's output.
    routing: the share of the source's choices of experts that the checkpoint makes too.
    """

    name: str
    own: float
    accumulated: float
    routing: float | None = None


@dataclass(frozen=True)
class WorstPart:
    """median: of the other parts' own errors. stands_out: it is far worse, or not finite."""

    name: str
    own: float
    median: float
    stands_out: bool


def worst_part(parts: list[PartError]) -> WorstPart | None:
    """None if no part differs from the source's."""
    worst = max(parts, key=lambda p: p.own if math.isfinite(p.own) else math.inf, default=None)
    if worst is None or worst.own == 0:
        return None
    others = [part.own for part in parts if part is not worst and math.isfinite(part.own)]
    median = statistics.median(others or [0.0])
    ordinary = worst.own <= max(_STANDS_OUT * median, _FLOOR)
    return WorstPart(worst.name, worst.own, median, not ordinary)


@dataclass(frozen=True)
class Gauge:
    """Measures errors on the first few windows, which is enough to tell parts apart."""

    windows: range
    cluster: Cluster

    @staticmethod
    def for_text(window_count: int, cluster: Cluster) -> "Gauge":
        return Gauge(range(min(max(window_count // 16, 1), 4)), cluster)

    def of_states(self, found: Stream, wanted: Stream, before: Stream | None = None) -> float:
        """The error of a hidden state, relative to its change since `before`, or to all of it."""

        def of_window(window: int) -> Iterable[float]:
            target = _state(wanted, window)
            gain = target if before is None else target - _state(before, window)
            # A block may add next to nothing, and an error of that size is no damage.
            scale = np.maximum(_energy(gain), _FLOOR * _energy(target))
            return list(_ratio(_energy(_state(found, window) - target), scale).reshape(-1))

        return self._mean(of_window)

    def of_logits(self, found: Stream, wanted: Stream) -> float:
        """The error of logits around their means, which the softmax ignores."""

        def of_window(window: int) -> Iterable[float]:
            for run in found.position_runs((window,)):
                logits = (one.logits((window,), run) for one in (found, wanted))
                spreads = compute.by_rows(lambda _, q, p: ((q - p).var(-1), p.var(-1)), *logits)
                yield from _ratio(*map(np.asarray, spreads)).tolist()

        return self._mean(of_window)

    def _mean(self, of_window: Callable[[int], Iterable[float]]) -> float:
        with np.errstate(all="ignore"):
            mine = [e for w in self.windows if self.cluster.owns(w) for e in of_window(w)]
        errors = [error for part in self.cluster.all_gather(mine) for error in part]
        return math.fsum(errors) / len(errors)  # exact, so the order does not show


def _state(stream: Stream, window: int) -> np.ndarray:
    return np.asarray(hidden(stream.states[window]), np.float32)


def _energy(state: np.ndarray) -> np.ndarray:
    return np.asarray(np.square(state).sum(-1))


def _ratio(error: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.asarray(error / np.maximum(scale, 1e-30))
