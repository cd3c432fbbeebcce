"""Statistics for layers of experts, each of which sees only the tokens that chose it.

A token counts by its gate², since that is how much of an expert's error reaches the block's output.
An expert with few tokens leans on the H of the whole layer. The last layer also aims past all that
the block still misses, with each expert taking the part that its own inputs predict:

    W* = W + share · D H⁻¹,   D = Σ gate · miss · inputᵀ.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.methods import statistics
from distq.methods.factors import (
    MOST_GREAT_DIRECTIONS,
    bulk_diagonal,
    damping,
    diagonal,
    flipped,
    plus_diagonal,
)
from distq.methods.weights import Weights

SAMPLED_ROWS = 64
_TOKENS_OF_A_CHANNEL = 2  # the layer's H counts for this many of an expert's own tokens


@dataclass(frozen=True)
class Gating:
    """slots: for each row, its place among the flattened gates. gates: (tokens, experts a token).

    weights: (tokens, 1). misses: (tokens, width), of the block's output, if they are to be mended.
    """

    slots: np.ndarray
    gates: mx.array
    weights: mx.array
    misses: mx.array | None


@dataclass(frozen=True)
class Routed:
    """A bundle at a layer of experts. rows: its inputs, sorted by expert, as `edges` tell."""

    rows: mx.array
    edges: list[int]
    gating: Gating | None = None


def products(seen: Routed, experts: range) -> Weights:
    """The terms of some experts' sums."""
    edges = seen.edges[experts.start : experts.stop + 1]
    own, gating, terms = slice(edges[0], edges[-1]), seen.gating, {}
    if not len(x := seen.rows[own]):
        return {}
    spans = mx.array([edges[:-1], edges[1:]], mx.uint32).T - edges[0]
    if gating is None:  # rows do not tell their token, so their own size keeps huge ones down
        weights = mx.rsqrt(mx.square(x).mean(-1, keepdims=True) + 1e-20)
        shares = mx.ones((len(x), 1))
    else:
        slots = mx.array(gating.slots[own])
        tokens, gates = slots // gating.gates.shape[1], gating.gates.reshape(-1, 1)[slots]
        shares = mx.square(gates)
        weights = gating.weights[tokens] * shares
        if gating.misses is not None:
            pulls = gating.misses[tokens] * (gating.weights[tokens] * gates)
            terms["pull"] = mx.segmented_mm(x.T, pulls, spans)
    terms["mass"] = mx.segmented_mm(
        mx.concatenate([shares, mx.square(shares)], 1).T, mx.ones_like(shares), spans
    )
    weighted, starts = x * weights, statistics.tile_starts(x.shape[1])
    for s in starts:
        terms[f"gram{s}"] = mx.segmented_mm(weighted[:, s : s + starts.step].T, x[:, s:], spans)
    return terms


@dataclass(frozen=True)
class Pooled:
    """The damped H of all of a layer's tokens, and their count."""

    gram: mx.array
    tokens: float

    @functools.cached_property
    def size(self) -> mx.array:
        return bulk_diagonal(self.gram).mean()


def from_sums(
    sums: Weights, experts: int, inputs: int, pooled: Pooled | None
) -> tuple[mx.array, mx.array | None]:
    """The damped H, and Dᵀ if there were misses. Uses up `sums`, which are empty without tokens."""
    mass = sums.pop("mass", mx.zeros((experts, 2, 1)))
    # Unequal gates make the tokens count as fewer.
    tokens = mx.maximum(mx.square(mass[:, 0]) / (mass[:, 1] + 1e-30), 1)
    pull = sums.pop("pull") / tokens[..., None] if "pull" in sums else None
    gram = statistics.symmetric(statistics.mean_tiles(sums, tokens, inputs))
    # With few tokens, the greatest directions are just those tokens.
    doubt = mx.minimum(MOST_GREAT_DIRECTIONS / tokens, 1)
    own = mx.maximum(bulk_diagonal(gram), doubt * diagonal(gram))
    if pooled is None:
        gram = plus_diagonal(gram, damping(own, tokens))
    else:
        size = own.mean(-1, keepdims=True) / pooled.size
        leaning = mx.where(size > 0, size, 1) * _TOKENS_OF_A_CHANNEL * inputs / tokens
        gram = plus_diagonal(gram, damping(own, pooled.tokens)) + leaning[..., None] * pooled.gram
    mx.eval(gram, pull)
    return gram, pull


def sampled(rows: int) -> slice:
    return slice(None, None, -(-rows // SAMPLED_ROWS))


def best_share(
    steps: mx.array, experts: range, count: int, held_out: Iterable[Routed], cluster: Cluster
) -> mx.array:
    """How much of their steps these of `count` experts should take. steps: their sampled rows.

    A token's experts predict much the same miss, so their moves are judged together.
    """

    def parabola(seen: Routed) -> Weights:
        assert seen.gating is not None and seen.gating.misses is not None
        gating, owners = seen.gating, np.repeat(np.arange(count), np.diff(seen.edges))
        ours = (experts.start <= owners) & (owners < experts.stop)
        which = mx.array(((owners - experts.start) * ours).astype(np.uint32))
        moves = mx.gather_mm(seen.rows[:, None], flipped(steps), rhs_indices=which)[:, 0]
        moves = mx.where(mx.array(ours.tolist())[:, None], moves, 0)[
            mx.array(np.argsort(gating.slots))
        ]
        moves = moves.reshape(*gating.gates.shape, -1) * gating.gates[..., None]
        misses, joint = seen.gating.misses, moves.sum(1)
        return {
            "slope": (gating.weights * joint * misses[:, sampled(misses.shape[1])]).sum(),
            "apart": (gating.weights * mx.square(moves).sum(1)).sum(),
            "joint": (gating.weights * mx.square(joint)).sum(),
            "choices": mx.array(float(gating.gates.shape[1])),
            "bundles": mx.array(1.0),
        }

    sums = cluster.all_sum(map(parabola, held_out))
    apart = sums["apart"]
    # The experts of other groups will overlap with these as these do with one another.
    overlap = mx.maximum(sums["joint"] - apart, 0) * (count - 1) / max(len(experts) - 1, 1)
    curvature = apart + overlap if len(experts) > 1 else apart * sums["choices"] / sums["bundles"]
    return mx.clip(sums["slope"] / (curvature + 1e-30), 0, 1)
