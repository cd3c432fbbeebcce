"""KL by position in one long window, which short calibration windows never reach."""

import itertools
from dataclasses import dataclass

import numpy as np

from distq.cluster import Cluster
from distq.evaluate import memory
from distq.evaluate.walk import Walk
from distq.events import Listener
from distq.sources.folder import ModelFolder
from distq.tracing.model import TracedModel

_FIRST_STRETCH = 256


@dataclass(frozen=True)
class Stretch:
    """The mean KL of the tokens from `start` up to `stop`."""

    start: int
    stop: int
    kl: float


def long_window(windows: np.ndarray, length: int) -> np.ndarray:
    """The scored windows end to end, with a BOS only at the start: (1, at most length + 1)."""
    shares_first = len(windows) > 1 and bool((windows[:, 0] == windows[0, 0]).all())
    tokens = np.concatenate([windows[0], windows[1:, int(shares_first) :].ravel()])
    return np.asarray(tokens[tokens >= 0][None, : length + 1])


def kl_by_position(
    source: ModelFolder,
    checkpoint: ModelFolder,
    window: np.ndarray,
    trusted: bool,
    report: Listener,
) -> list[Stretch]:
    """On one rank, a block at a time. Each stretch is as long as all before it."""
    alone = Cluster()
    theirs, ours = (TracedModel(folder, trusted, alone) for folder in (source, checkpoint))
    budget = memory.fit([theirs, ours], window.shape[1], alone)
    kl = Walk(theirs, window, alone, report, budget).scores_alone(ours).joined("kl")
    edges = [
        0,
        *(_FIRST_STRETCH << n for n in range(32) if 1.5 * (_FIRST_STRETCH << n) <= len(kl)),
        len(kl),
    ]
    return [Stretch(a, b, float(kl[a:b].mean())) for a, b in itertools.pairwise(edges)]
