"""Hessians for layers of experts, each of which sees only the tokens that chose it.

A token counts by its gate², since that is how much of an expert's error reaches the block's output.
An expert with few tokens leans on the H of the whole layer. The last layer's asymmetric calibration
makes up for all that the block still misses, and each expert takes what its own inputs predict:

    W* = W + share · D H⁻¹,   D = Σ gate · miss · inputᵀ.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx

from distq.methods import cholesky, hessians
from distq.methods.weights import AllSum, Weights

SAMPLED_ROWS = 64
_TOKENS_OF_A_CHANNEL = 2  # the layer's H counts for this many of an expert's own tokens


@dataclass(frozen=True)
class Gating:
    """slots: for each row, its place among the flattened gates. gates: (tokens, experts a token).

    weights: (tokens, 1). misses: (tokens, width), the errors in the block's output.
    """

    slots: mx.array
    gates: mx.array
    weights: mx.array
    misses: mx.array | None


@dataclass(frozen=True)
class Routed:
    """A batch at a layer of experts. rows: its inputs, sorted by expert, as `edges` tell."""

    rows: mx.array
    edges: list[int]
    gating: Gating | None = None


def products(seen: Routed, experts: range) -> Weights:
    """One batch's terms of the sums, for some experts. Each has an axis of experts in front."""
    edges = seen.edges[experts.start : experts.stop + 1]
    own, gating, terms = slice(edges[0], edges[-1]), seen.gating, {}
    if not len(x := seen.rows[own]):
        return {}
    spans = mx.array([edges[:-1], edges[1:]], mx.uint32).T - edges[0]
    if gating is None:  # rows do not tell their token, so their own size keeps huge ones down
        weights = mx.rsqrt(mx.square(x).mean(-1, keepdims=True) + 1e-20)
        shares = mx.ones((len(x), 1))
    else:
        slots = gating.slots[own]
        tokens, gates = slots // gating.gates.shape[1], gating.gates.reshape(-1, 1)[slots]
        shares = mx.square(gates)
        weights = gating.weights[tokens] * shares
        if gating.misses is not None:
            pulls = gating.misses[tokens] * (gating.weights[tokens] * gates)
            terms["pull"] = mx.segmented_mm(x.T, pulls, spans)
    terms["mass"] = mx.segmented_mm(
        mx.concatenate([shares, mx.square(shares)], 1).T, mx.ones_like(shares), spans
    )
    weighted, starts = x * weights, hessians.tile_starts(x.shape[1])
    for s in starts:
        terms[f"hessian{s}"] = mx.segmented_mm(weighted[:, s : s + starts.step].T, x[:, s:], spans)
    return terms


@dataclass(frozen=True)
class Pooled:
    """The damped H of all of a layer's tokens, and their count."""

    hessian: mx.array
    tokens: float

    @functools.cached_property
    def size(self) -> mx.array:
        return cholesky.bulk_diagonal(self.hessian).mean()


def from_sums(
    sums: Weights, experts: int, inputs: int, pooled: Pooled | None
) -> tuple[mx.array, mx.array | None]:
    """The damped H: (experts, inputs, inputs), and Dᵀ if there were misses.

    sums: of `products`, or empty if no token came. Each is removed as it is used.
    """
    mass = sums.pop("mass", mx.zeros((experts, 2, 1)))
    # Unequal gates make the tokens count as fewer.
    tokens = mx.maximum(mx.square(mass[:, 0]) / (mass[:, 1] + 1e-30), 1)
    pull = sums.pop("pull") / tokens[..., None] if "pull" in sums else None
    hessian = hessians.symmetric(hessians.mean_tiles(sums, tokens, inputs))
    # With few tokens, the greatest directions are just those tokens.
    doubt = mx.minimum(cholesky.MOST_GREAT_DIRECTIONS / tokens, 1)
    own = mx.maximum(cholesky.bulk_diagonal(hessian), doubt * cholesky.diagonal(hessian))
    if pooled is None:
        hessian = cholesky.plus_diagonal(hessian, cholesky.damping(own, tokens))
    else:
        size = own.mean(-1, keepdims=True) / pooled.size
        leaning = mx.where(size > 0, size, 1) * _TOKENS_OF_A_CHANNEL * inputs / tokens
        hessian = (
            cholesky.plus_diagonal(hessian, cholesky.damping(own, pooled.tokens))
            + leaning[..., None] * pooled.hessian
        )
    mx.eval(hessian, pull)
    return hessian, pull


def sampled(rows: int) -> slice:
    return slice(None, None, -(-rows // SAMPLED_ROWS))


def best_share(
    steps: mx.array, experts: range, count: int, held_out: Iterable[Routed], all_sum: AllSum
) -> mx.array:
    """How much of their steps these of `count` experts should take. steps: their sampled rows.

    A token's experts predict much the same miss, so their moves are judged together.
    """

    def parabola(seen: Routed) -> Weights:
        assert seen.gating is not None and seen.gating.misses is not None
        gating, places = seen.gating, mx.arange(len(seen.rows))
        owners = mx.searchsorted(mx.array(seen.edges[1:]), places, side="right").astype(mx.int32)
        ours = (experts.start <= owners) & (owners < experts.stop)
        which = ((owners - experts.start) * ours).astype(mx.uint32)
        moves = mx.gather_mm(seen.rows[:, None], cholesky.flipped(steps), rhs_indices=which)[:, 0]
        moves = mx.where(ours[:, None], moves, 0)[mx.argsort(gating.slots)]
        moves = moves.reshape(*gating.gates.shape, -1) * gating.gates[..., None]
        misses, joint = seen.gating.misses, moves.sum(1)
        return {
            "slope": (gating.weights * joint * misses[:, sampled(misses.shape[1])]).sum(),
            "apart": (gating.weights * mx.square(moves).sum(1)).sum(),
            "joint": (gating.weights * mx.square(joint)).sum(),
            "choices": mx.array(float(gating.gates.shape[1])),
            "batches": mx.array(1.0),
        }

    sums = all_sum(map(parabola, held_out))
    apart = sums["apart"]
    # The experts of other groups will overlap with these as these do with one another.
    overlap = mx.maximum(sums["joint"] - apart, 0) * (count - 1) / max(len(experts) - 1, 1)
    curvature = apart + overlap if len(experts) > 1 else apart * sums["choices"] / sums["batches"]
    return mx.clip(sums["slope"] / (curvature + 1e-30), 0, 1)
