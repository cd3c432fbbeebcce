"""Aim past the error that earlier layers made (GPTAQ, arXiv:2504.02692).

W* = W + share · D H⁻¹ maps the quantized stream to the source's output. The whole step fits
the calibration text too well, so its share is the one that is best on held-out windows.
"""

from collections.abc import Iterable

import mlx.core as mx

from distq.cluster import Cluster
from distq.methods.factors import Factors
from distq.methods.statistics import Observation, Statistics

_SAMPLED_ROWS = 384


def corrected(
    weight: mx.array,
    train: Statistics,
    held_out: Iterable[Observation],
    factors: Factors,
    cluster: Cluster,
) -> mx.array:
    """W* for every row. weight: (rows, inputs). held_out: this rank's windows."""
    steps = [weight[:0]]
    for rows in cluster.pieces(len(weight)):
        steps.append(factors.solve(train.drift(weight, rows)))
        mx.eval(steps[-1])
    step = cluster.gather_rows({"step": mx.concatenate(steps)})["step"]
    del steps
    sample = slice(None, None, max(1, len(weight) // _SAMPLED_ROWS))

    def parabola(seen: Observation) -> dict[str, mx.array]:
        """The held-out error is a parabola in the share."""
        moves = seen.inputs @ step[sample].T
        weighted = moves * seen.weights
        slope = (weighted * seen.misses(weight, sample)).sum()
        return {"slope": slope, "curvature": (weighted * moves).sum()}

    sums = cluster.all_sum(map(parabola, held_out))
    return weight + mx.clip(sums["slope"] / (sums["curvature"] + 1e-30), 0, 1) * step
