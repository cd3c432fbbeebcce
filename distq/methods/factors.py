"""H = L Lᵀ, a panel of columns at a time, with each panel's rows shared out over ranks.

Only a panel's corner needs LAPACK; the rest is matmul, which runs on the GPU.
"""

import functools
import itertools
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster

_WIDEST_PANEL = 640
_DAMPING_TRIES = 8


@dataclass(frozen=True)
class Factors:
    """H[order][:, order] = L Lᵀ. order: (inputs,), by rising diag(H).

    panels: L[span.start:, span] for each of `spans(inputs)`. inverses: of their corners.
    """

    gram: mx.array
    order: mx.array
    panels: list[mx.array]
    inverses: list[mx.array]

    @functools.cached_property
    def importance(self) -> mx.array:
        """What a miss in each column costs once those rounded after it have made up for it."""
        pivots = mx.concatenate([mx.diagonal(panel) for panel in self.panels])
        return mx.square(pivots)[mx.argsort(self.order)]

    def solve(self, rows: mx.array) -> mx.array:
        """rows · H⁻¹"""
        rest, halfway = mx.contiguous(rows.T)[self.order], []
        for panel, inverse in zip(self.panels, self.inverses, strict=True):
            halfway.append(inverse @ rest[: len(inverse)])
            rest = rest[len(inverse) :] - panel[len(inverse) :] @ halfway[-1]
        solved = rest
        for panel, inverse in zip(self.panels[::-1], self.inverses[::-1], strict=True):
            head = inverse.T @ (halfway.pop() - panel[len(inverse) :].T @ solved)
            solved = mx.concatenate([head, solved])
        return mx.contiguous(solved[mx.argsort(self.order)].T)


def spans(inputs: int) -> list[slice]:
    count = -(-inputs // _WIDEST_PANEL)
    edges = (inputs * panel // count for panel in range(count + 1))
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def damping(diagonal: np.ndarray, tokens: int) -> np.ndarray:
    """What to add to diag(H): the more, the fewer tokens there were per channel."""
    share = 4 * len(diagonal) / tokens + 0.01
    # The flat part leads to plain rounding where a channel, or an expert, saw next to nothing.
    flat = (1e-4 + share * (8 / tokens) ** 2) * diagonal.mean() + 1e-20
    return np.asarray(share * diagonal + flat, np.float32)


def damp(gram: mx.array, tokens: int) -> mx.array:
    return gram + mx.diag(mx.array(damping(np.array(mx.diag(gram)), tokens)))


def reorder(symmetric: mx.array, rows: mx.array, columns: mx.array) -> mx.array:
    """symmetric[rows][:, columns]. Gathering whole rows twice is several times quicker."""
    return mx.contiguous(symmetric[columns].T)[rows]


def factorise(gram: mx.array, cluster: Cluster) -> Factors:
    """Factorise a damped H, damping it further if it proves not to be positive definite."""
    if not mx.isfinite(gram.sum()):
        raise FloatingPointError("its input statistics are not finite")
    order = cluster.lead_arrays(lambda: {"order": mx.argsort(mx.diag(gram))})["order"]
    for attempt in range(_DAMPING_TRIES):
        factors = Factors(gram, order, [], [])
        if all(_add_panel(factors, span, cluster) for span in spans(len(gram))):
            return factors
        gram = gram + mx.diag(mx.abs(mx.diag(gram)) * 0.01 * 4**attempt)
    raise FloatingPointError("its input statistics cannot be factorised")


def _add_panel(factors: Factors, span: slice, cluster: Cluster) -> bool:
    inputs, order = len(factors.order), factors.order
    columns = mx.contiguous(factors.gram[order[span]].T)

    def remainder(start: int, stop: int) -> mx.array:
        """What earlier panels leave of some rows of this one."""
        left = columns[order[start:stop]]
        for panel in factors.panels:
            top = inputs - len(panel)
            left -= panel[start - top : stop - top] @ panel[span.start - top : span.stop - top].T
        return left

    corner = cluster.lead_arrays(lambda: _cholesky(remainder(span.start, span.stop)))
    if not corner:
        return False
    below = [
        remainder(span.stop + rows.start, span.stop + rows.stop) @ corner["inverse"].T
        for rows in cluster.pieces(inputs - span.stop)
    ]
    whole = cluster.gather_rows({"rows": mx.concatenate([corner["lower"][:0], *below])})["rows"]
    factors.panels.append(mx.concatenate([corner["lower"], whole]))
    factors.inverses.append(corner["inverse"])
    mx.eval(factors.panels[-1])
    return True


def _cholesky(matrix: mx.array) -> dict[str, mx.array]:
    """Empty if it fails. It then returns garbage without raising, so check it rebuilds diag(H)."""
    mx.eval(matrix)
    lower = mx.linalg.cholesky(matrix, stream=mx.cpu)
    mx.eval(lower)
    rebuilt = mx.square(lower).sum(1) / mx.diag(matrix)
    if not mx.all((mx.abs(rebuilt - 1) < 1e-2) & (mx.diag(lower) > 0)):
        return {}
    return {"lower": lower, "inverse": mx.linalg.tri_inv(lower, stream=mx.cpu)}
