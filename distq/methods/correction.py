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
_WEIGHTS_AT_ONCE = 2**24


def corrected(
    weight: mx.array,
    own: slice,
    train: Statistics | None,
    held_out: Iterable[Observation],
    factors: Factors | None,
    cluster: Cluster,
) -> mx.array:
    """W* for this rank's `own` rows, which need `train` and `factors`. held_out: its windows."""
    steps, count = [weight[:0]], max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
    for start in range(own.start, own.stop, count):
        assert train and factors
        drift = train.drift(weight, slice(start, min(start + count, own.stop)))
        steps.append(mx.contiguous(factors.solve(drift).T))
        mx.eval(steps[-1])
    step = mx.concatenate(steps)
    del steps
    stride = -(-len(weight) // _SAMPLED_ROWS)
    mine = step[-own.start % stride :: stride].astype(mx.bfloat16)
    sampled = cluster.gather_rows({"step": mine})["step"].astype(mx.float32)
    share = _best_share(sampled, weight, slice(None, None, stride), held_out, cluster)
    return weight[own] + share * step


def input_map(
    sample: mx.array,
    train: Statistics,
    held_out: Iterable[Observation],
    factors: Factors,
    cluster: Cluster,
) -> mx.array:
    """A, for W* = W + W A with any W that reads these inputs. sample: the rows of some such W."""
    assert train.input_drift is not None
    whole = mx.contiguous(factors.solve(train.input_drift.T).T)
    mx.eval(whole)
    sample = sample[:: -(-len(sample) // _SAMPLED_ROWS)]
    return _best_share(sample @ whole, sample, slice(None), held_out, cluster) * whole


def _best_share(
    step: mx.array, weight: mx.array, rows: slice, held_out: Iterable[Observation], cluster: Cluster
) -> mx.array:
    """The held-out error is a parabola in the share. step: that of the weight's `rows`."""

    def parabola(seen: Observation) -> dict[str, mx.array]:
        moves = seen.inputs @ step.T
        weighted = moves * seen.weights
        slope = (weighted * seen.misses(weight, rows)).sum()
        return {"slope": slope, "curvature": (weighted * moves).sum()}

    sums = cluster.all_sum(map(parabola, held_out))
    return mx.clip(sums["slope"] / (sums["curvature"] + 1e-30), 0, 1)
