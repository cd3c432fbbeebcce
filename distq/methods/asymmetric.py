"""Asymmetric calibration: make up for earlier layers' errors (GPTAQ, arXiv:2504.02692; Qronos).

W* = W + share · D H⁻¹ maps the quantized model's inputs to the source's outputs, with D and H as
in `hessians`. The whole step fits the calibration text too well, so its share is the one that is
best on held-out windows.
"""

from collections.abc import Iterable

import mlx.core as mx

from distq.methods.cholesky import Factors
from distq.methods.hessians import Observation, Statistics
from distq.methods.weights import AllSum, Weights

_SAMPLED_ROWS = 384
_WEIGHTS_AT_ONCE = 2**24


def stride_of_sample(rows: int) -> int:
    """The share is judged on every so many rows."""
    return -(-rows // _SAMPLED_ROWS)


def whole_step(weight: mx.array, rows: slice, train: Statistics, factors: Factors) -> mx.array:
    """D H⁻¹ for some rows of the weight: (those rows, inputs). weight: (rows, inputs)."""
    steps, count = [weight[:0]], max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
    for start in range(rows.start, rows.stop, count):
        drift = train.drift(weight, slice(start, min(start + count, rows.stop)))
        steps.append(mx.contiguous(factors.solve(drift).T))
        mx.eval(steps[-1])
    return mx.concatenate(steps)


def input_map(train: Statistics, factors: Factors) -> mx.array:
    """A: (inputs, inputs), such that W A is the whole step of any W that reads these inputs."""
    assert train.input_drift is not None
    whole = mx.contiguous(factors.solve(train.input_drift.T).T)
    mx.eval(whole)
    return whole


def best_share(
    step: mx.array, weight: mx.array, rows: slice, held_out: Iterable[Observation], all_sum: AllSum
) -> mx.array:
    """From 0 to 1. The held-out error is a parabola in it. step: that of the weight's `rows`."""

    def parabola(seen: Observation) -> Weights:
        moves = seen.inputs @ step.T
        weighted = moves * seen.weights
        slope = (weighted * seen.misses(weight, rows)).sum()
        return {"slope": slope, "curvature": (weighted * moves).sum()}

    sums = all_sum(map(parabola, held_out))
    return mx.clip(sums["slope"] / (sums["curvature"] + 1e-30), 0, 1)
