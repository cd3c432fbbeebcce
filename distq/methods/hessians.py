"""The Hessian of a linear's error, and the other sums over tokens that stand in for its inputs.

With X the inputs in the quantized stream and T the outputs wanted, a candidate Ŵ errs by

    ‖X Ŵᵀ − T‖² = tr(Δ H Δᵀ) − 2 tr(Δ Dᵀ) + constant,   Δ = Ŵ − W,

where the Hessian is H = XᵀX and D = (T − X Wᵀ)ᵀ X. So searches need no more forward passes.
"""

from dataclasses import dataclass

import mlx.core as mx

from distq.methods.cholesky import bulk_diagonal, damping, flipped
from distq.methods.weights import Weights

_TILE = 192
_MOST_TOKENS_OF_A_CHANNEL = 18


@dataclass(frozen=True)
class Observation:
    """A batch of windows at one linear, a row per token.

    inputs: (tokens, inputs), from the quantized stream.
    target: the source's inputs (tokens, inputs), or with `of_outputs` the outputs wanted
        (tokens, rows). None if only H is needed.
    weights: (tokens, 1), how much each token's error counts.
    repeats: (tokens, 1), how often it enters the sums.
    """

    inputs: mx.array
    target: mx.array | None
    weights: mx.array
    of_outputs: bool = False
    repeats: mx.array | int = 1

    def misses(self, weight: mx.array, rows: slice) -> mx.array:
        """T − X Wᵀ for some rows of the weight: (tokens, rows)."""
        assert self.target is not None
        if self.of_outputs:
            return self.target[:, rows] - self.inputs @ weight[rows].T
        return (self.target - self.inputs) @ weight[rows].T


@dataclass(frozen=True)
class Statistics:
    """Means over tokens. hessian: (inputs, inputs), with `damping` added to its diagonal.

    input_drift: (X̃ − X)ᵀX, or else output_cross: TᵀX. Neither, without a target.
    """

    hessian: mx.array
    damping: mx.array
    tokens: float
    input_drift: mx.array | None = None
    output_cross: mx.array | None = None

    def drift(self, weight: mx.array, rows: slice) -> mx.array:
        """Dᵀ for some rows of the weight: (inputs, rows)."""
        if self.output_cross is not None:
            undamped = self.output_cross[rows] + weight[rows] * self.damping
            return mx.addmm(undamped.T, self.hessian, weight[rows].T, alpha=-1)
        assert self.input_drift is not None
        return self.input_drift.T @ weight[rows].T


def products(seen: Observation) -> Weights:
    """One observation's terms of the sums. H is symmetric, so only its upper tiles are made."""
    x, weights, starts = seen.inputs, seen.weights, tile_starts(seen.inputs.shape[1])
    if seen.of_outputs:  # no norm stands before such a layer, and a few tokens would decide for all
        weights = weights * mx.rsqrt(mx.square(x).mean(-1, keepdims=True) * weights + 1e-20)
    weighted = x * (weights * seen.repeats)
    terms = {f"hessian{s}": weighted[:, s : s + starts.step].T @ x[:, s:] for s in starts}
    if seen.target is not None and seen.of_outputs:
        terms["output_cross"] = seen.target.T @ weighted
    elif seen.target is not None:
        terms["input_drift"] = (seen.target - x).T @ weighted
    return terms | {"tokens": mx.array(float(len(x)))}


def from_sums(sums: Weights, inputs: int) -> Statistics:
    """sums: of `products`. Each is removed as it is used, which frees its memory."""
    tokens = mx.maximum(sums.pop("tokens", 0.0), 1)
    hessian = symmetric(mean_tiles(sums, tokens, inputs))
    # No amount of one kind of text shows the inputs that other kinds bring, so damping has a floor.
    added = damping(bulk_diagonal(hessian), mx.minimum(tokens, _MOST_TOKENS_OF_A_CHANNEL * inputs))
    crosses = {name: sums.pop(name) / tokens for name in list(sums)}
    hessian[mx.arange(inputs), mx.arange(inputs)] += added
    mx.eval(hessian, added, crosses)
    return Statistics(hessian, added, float(tokens), **crosses)


def mean_tiles(sums: Weights, tokens: mx.array, inputs: int) -> list[mx.array]:
    """Remove H's tiles from `sums`, as means. tokens: a count, or (experts, 1)."""
    starts = tile_starts(inputs)
    shapes = {s: (*tokens.shape[:1], min(starts.step, inputs - s), inputs - s) for s in starts}
    return [sums.pop(f"hessian{s}", mx.zeros(shapes[s])) / tokens[..., None] for s in starts]


def symmetric(tiles: list[mx.array]) -> mx.array:
    """The whole of H, from its upper tiles. It empties their list, to free their memory."""
    starts, strips = tile_starts(tiles[0].shape[-1]), []
    for number, start in enumerate(starts):
        left = [
            flipped(tile[..., start - first : start - first + starts.step])
            for first, tile in zip(starts[:number], tiles, strict=False)
        ]
        strips.append(mx.concatenate([*left, tiles[number]], axis=-1))
    del tiles[:], left
    mx.eval(strips)
    hessian = mx.concatenate(strips, axis=-2)
    mx.eval(hessian)
    return hessian


def tile_starts(inputs: int) -> range:
    return range(0, inputs, max(_TILE, inputs // 8))
