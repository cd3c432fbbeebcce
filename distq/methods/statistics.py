"""Sums over tokens that stand in for a linear's inputs.

With X the inputs in the quantized stream and T the outputs wanted, a candidate Ŵ errs by

    ‖X Ŵᵀ − T‖² = tr(Δ H Δᵀ) − 2 tr(Δ Dᵀ) + constant,   Δ = Ŵ − W,

where H = XᵀX and D = (T − X Wᵀ)ᵀ X. So searches need no further forward pass.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from distq.cluster import Cluster
from distq.methods.factors import bulk_diagonal, damping, flipped
from distq.methods.weights import Weights

_TILE = 192
_MOST_TOKENS_OF_A_CHANNEL = 18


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

    input_drift: (X̃ − X)ᵀX, or else output_cross: TᵀX. Neither, if nothing was wanted.
    """

    gram: mx.array
    damping: mx.array
    tokens: float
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
    x, weights, starts = seen.inputs, seen.weights, tile_starts(seen.inputs.shape[1])
    if seen.of_outputs:  # no norm stands before such a layer, and a few tokens would decide for all
        weights = weights * mx.rsqrt(mx.square(x).mean(-1, keepdims=True) * weights + 1e-20)
    weighted = x * weights
    terms = {f"gram{s}": weighted[:, s : s + starts.step].T @ x[:, s:] for s in starts}
    if seen.wanted is not None and seen.of_outputs:
        terms["output_cross"] = seen.wanted.T @ weighted
    elif seen.wanted is not None:
        terms["input_drift"] = (seen.wanted - x).T @ weighted
    return terms | {"tokens": mx.array(float(len(x)))}


def from_sums(sums: Weights, inputs: int) -> Statistics:
    """Uses up `sums`."""
    tokens = mx.maximum(sums.pop("tokens", 0.0), 1)
    gram = symmetric(mean_tiles(sums, tokens, inputs))
    # No amount of one kind of text shows the inputs that other kinds bring, so damping has a floor.
    added = damping(bulk_diagonal(gram), mx.minimum(tokens, _MOST_TOKENS_OF_A_CHANNEL * inputs))
    crosses = {name: sums.pop(name) / tokens for name in list(sums)}
    gram[mx.arange(inputs), mx.arange(inputs)] += added
    mx.eval(gram, added, crosses)
    return Statistics(gram, added, float(tokens), **crosses)


def mean_tiles(sums: Weights, tokens: mx.array, inputs: int) -> list[mx.array]:
    """Takes H's out of `sums`, if any token came. tokens: a count, or (experts, 1)."""
    starts = tile_starts(inputs)
    shapes = {s: (*tokens.shape[:1], min(starts.step, inputs - s), inputs - s) for s in starts}
    return [sums.pop(f"gram{s}", mx.zeros(shapes[s])) / tokens[..., None] for s in starts]


def symmetric(tiles: list[mx.array]) -> mx.array:
    """The whole of H. Uses up the tiles."""
    starts, strips = tile_starts(tiles[0].shape[-1]), []
    for number, start in enumerate(starts):
        left = [
            flipped(tile[..., start - first : start - first + starts.step])
            for first, tile in zip(starts[:number], tiles, strict=False)
        ]
        strips.append(mx.concatenate([*left, tiles[number]], axis=-1))
    del tiles[:], left
    mx.eval(strips)
    gram = mx.concatenate(strips, axis=-2)
    mx.eval(gram)
    return gram


def tile_starts(inputs: int) -> range:
    return range(0, inputs, max(_TILE, inputs // 8))
