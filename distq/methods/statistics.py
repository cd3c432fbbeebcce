"""Sums over tokens that stand in for a linear's inputs.

With X the inputs in the quantized stream and T the outputs wanted, a candidate Ŵ errs by

    ‖X Ŵᵀ − T‖² = tr(Δ H Δᵀ) − 2 tr(Δ Dᵀ) + constant,   Δ = Ŵ − W,

where H = XᵀX and D = (T − X Wᵀ)ᵀ X. So searches need no further forward pass.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from distq.cluster import Cluster
from distq.methods.factors import damping, diagonal, flipped, plus_diagonal
from distq.methods.weights import Weights

_TILE = 192


@dataclass(frozen=True)
class Observation:
    """A batch of windows at one linear, a row per token.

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

    For experts, both have a further axis in front.
    input_drift: (X̃ − X)ᵀX, or else output_cross: TᵀX. Neither, if nothing was wanted.
    """

    gram: mx.array
    damping: mx.array
    input_drift: mx.array | None = None
    output_cross: mx.array | None = None

    def drift(self, weight: mx.array, rows: slice) -> mx.array:
        """Dᵀ for some rows of the weight: (inputs, rows)."""
        if self.output_cross is not None:
            undamped = self.output_cross[rows] + weight[rows] * self.damping
            return mx.addmm(undamped.T, self.gram, weight[rows].T, alpha=-1)
        assert self.input_drift is not None
        return self.input_drift.T @ weight[rows].T


def collect(
    observations: Iterable[Observation],
    inputs: int,
    cluster: Cluster,
    owners: Sequence[int] | None = None,
) -> Statistics | None:
    """Sum all ranks' observations, for the owners alone. By default, those are all ranks."""
    ranks = range(cluster.size) if owners is None else owners
    sums = cluster.sum_for(lambda _: ranks, map(_products, observations))
    return from_sums(sums, inputs) if cluster.rank in ranks else None


def _products(seen: Observation) -> Weights:
    """One observation's terms. H is symmetric, so only tiles on and above its diagonal count."""
    x, weighted, starts = seen.inputs, seen.inputs * seen.weights, _starts(seen.inputs.shape[1])
    terms = {f"gram{s}": weighted[:, s : s + starts.step].T @ x[:, s:] for s in starts}
    if seen.wanted is not None and seen.of_outputs:
        terms["output_cross"] = seen.wanted.T @ weighted
    elif seen.wanted is not None:
        terms["input_drift"] = (seen.wanted - x).T @ weighted
    return terms | {"tokens": mx.array(float(len(x)))}


def products_by_expert(inputs: mx.array, edges: Sequence[int]) -> Weights:
    """The terms of some experts. inputs: sorted by expert, which `edges` tell apart."""
    x, starts = inputs[edges[0] : edges[-1]], _starts(inputs.shape[1])
    # Sorted rows do not tell their token, so their own size keeps huge ones down.
    weighted = x * mx.rsqrt(mx.square(x).mean(-1, keepdims=True) + 1e-20)
    spans = mx.array([edges[:-1], edges[1:]], mx.uint32).T - edges[0]
    return {
        f"gram{s}": mx.segmented_mm(weighted[:, s : s + starts.step].T, x[:, s:], spans)
        for s in (starts if len(x) else ())
    }


def from_sums(sums: Weights, inputs: int) -> Statistics:
    """Uses up `sums`. tokens: a count, or (experts, 1). No Gram need be there if none came."""
    tokens, starts = mx.maximum(sums.pop("tokens", 0.0), 1), _starts(inputs)
    tiles = [
        sums.pop(
            f"gram{s}", mx.zeros((*tokens.shape[:1], min(starts.step, inputs - s), inputs - s))
        )
        / tokens[..., None]
        for s in starts
    ]
    added = damping(mx.concatenate(list(map(diagonal, tiles)), axis=-1), tokens)
    strips = []
    for number, start in enumerate(starts):
        left = [
            flipped(tile[..., start - first : start - first + starts.step])
            for first, tile in zip(starts[:number], tiles, strict=False)
        ]
        own = plus_diagonal(tiles[number], added[..., start : start + starts.step])
        strips.append(mx.concatenate([*left, own], axis=-1))
    crosses = {name: sums.pop(name) / tokens for name in list(sums)}
    del tiles, left, own
    mx.eval(strips, added, crosses)
    gram = mx.concatenate(strips, axis=-2)
    mx.eval(gram)
    return Statistics(gram, added, **crosses)


def _starts(inputs: int) -> range:
    return range(0, inputs, max(_TILE, inputs // 8))
