"""Sums over tokens that stand in for a linear's inputs.

With X the inputs in the quantized stream and T the outputs wanted, a candidate Ŵ errs by

    ‖X Ŵᵀ − T‖² = tr(Δ H Δᵀ) − 2 tr(Δ Dᵀ) + constant,   Δ = Ŵ − W,

where H = XᵀX and D = (T − X Wᵀ)ᵀ X. So searches need no further forward pass.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.methods.factors import damping
from distq.methods.weights import Weights

_TILE = 192


@dataclass(frozen=True)
class Observation:
    """One window at one linear, a row per token.

    inputs: (tokens, inputs), from the quantized stream.
    wanted: the source's inputs (tokens, inputs), or with `of_outputs` the outputs wanted
        (tokens, rows). None if only H is needed.
    weights: (tokens, 1), how much each token counts.
    """

    inputs: mx.array
    wanted: mx.array | None
    weights: mx.array
    of_outputs: bool = False

    def misses(self, weight: mx.array, rows: slice) -> mx.array:
        """T − X Wᵀ for some rows of the weight: (tokens, rows)."""
        assert self.wanted is not None
        if self.of_outputs:
            return self.wanted[:, rows] - self.inputs @ weight[rows].T
        return (self.wanted - self.inputs) @ weight[rows].T


@dataclass(frozen=True)
class Statistics:
    """Means over tokens. gram: (inputs, inputs), with `damping` added to its diagonal.

    input_drift: (X̃ − X)ᵀX, or else output_cross: TᵀX. Neither, if nothing was wanted.
    """

    gram: mx.array
    damping: mx.array
    tokens: int
    input_drift: mx.array | None = None
    output_cross: mx.array | None = None

    def drift(self, weight: mx.array, rows: slice) -> mx.array:
        """D for some rows of the weight: (rows, inputs)."""
        if self.output_cross is not None:
            return self.output_cross[rows] - weight[rows] @ self.gram + weight[rows] * self.damping
        assert self.input_drift is not None
        return weight[rows] @ self.input_drift


def collect(observations: Iterable[Observation], inputs: int, cluster: Cluster) -> Statistics:
    """Sum this rank's observations, then all ranks'."""
    return from_sums(cluster.all_sum(map(products, observations)), inputs)


def products(seen: Observation) -> Weights:
    """One observation's terms. H is symmetric, so only tiles on and above its diagonal count."""
    x, weighted, starts = seen.inputs, seen.inputs * seen.weights, _starts(seen.inputs.shape[1])
    terms = {f"gram{s}": weighted[:, s : s + starts.step].T @ x[:, s:] for s in starts}
    if seen.wanted is not None and seen.of_outputs:
        terms["output_cross"] = seen.wanted.T @ weighted
    elif seen.wanted is not None:
        terms["input_drift"] = (seen.wanted - x).T @ weighted
    return terms | {"tokens": mx.array(float(len(x)))}


def from_sums(sums: Weights, inputs: int) -> Statistics:
    """Uses up `sums`, which is empty if no token came."""
    tokens = int(sums.pop("tokens", 0))
    gram = np.zeros((inputs, inputs), np.float32)
    for start in _starts(inputs) if tokens else ():
        tile = np.asarray(sums.pop(f"gram{start}")) / np.float32(tokens)
        gram[start : start + len(tile), start:] = tile
        gram[start:, start : start + len(tile)] = tile.T
    with np.errstate(all="ignore"):  # the factorisation reports what is not finite
        added = damping(gram.diagonal(), max(tokens, 1))
        gram[np.diag_indices(inputs)] += added
    crosses = {name: sums.pop(name) / tokens for name in list(sums)}
    mx.eval(crosses)
    return Statistics(mx.array(gram), mx.array(added), tokens, **crosses)


def _starts(inputs: int) -> range:
    return range(0, inputs, max(_TILE, inputs // 8))
