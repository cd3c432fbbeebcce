"""Spend a budget of bytes where it lowers KL most.

A layer's expected KL at some precision is ½ Σ_ij row_i · column_j · miss_ij², where the two
importances are the pivots of its output Fisher and its Hessian. Layers' costs add up, so choosing
one precision for each is a knapsack problem.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from distq.methods import cholesky
from distq.methods.clipping import group_errors, search_range
from distq.methods.output_fisher import tile_size
from distq.methods.weights import in_groups
from distq.settings import Precision

_SAMPLED_ROWS, _WEIGHTS_AT_ONCE = 48, 2**24
_NEGLIGIBLE = 1e-30
# Measured KL over its price, against that at 3 bits: 1.3 on the calibration text, and 1.6 on code.
EXCESS_UNDER_GPTQ = {2: 1.5}  # by bits: four codes leave little room to make up for errors


@dataclass(frozen=True, order=True)
class Option:
    size: int
    cost: float
    precision: Precision


def tile_hessians(inputs: mx.array, weights: mx.array) -> mx.array:
    """Tiles on the Hessian's diagonal: (tiles, size, size). inputs: (tokens, inputs).

    A survey has too few tokens for the whole of a wide layer's. weights: (tokens, 1).
    """
    tiles = mx.unflatten(inputs, 1, (-1, tile_size(inputs.shape[1]))).swapaxes(0, 1)
    return cholesky.flipped(tiles * weights) @ tiles


def importance_under_gptq(tiles: mx.array, tokens: int) -> mx.array:
    """What a miss in each column costs once GPTQ has made up for it: (inputs,).

    The damping is divided out again, or layers would be priced by the size of their tiles.
    """
    damping = cholesky.damping(cholesky.bulk_diagonal(tiles), tokens)
    importance = cholesky.factorise(cholesky.plus_diagonal(tiles, damping)).importance
    return importance.reshape(-1) / (1 + cholesky.damping_share(tiles.shape[-1], tokens))


def expected_costs(
    weight: mx.array, by_row: mx.array, by_column: mx.array, precisions: Sequence[Precision]
) -> list[float]:
    """The KL at each precision. weight: (rows, inputs). by_row, by_column: their importance.

    Rows are sampled in proportion to what they are likely to cost.
    """
    power = row_power(weight) + 1e-30
    mass = mx.cumsum(by_row * power)
    marks = (mx.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * mass[-1]
    rows = mx.minimum(mx.searchsorted(mass, marks), len(mass) - 1)
    sample = weight[rows] * mx.rsqrt(power[rows])[:, None]
    grids = (search_range(sample, by_column, precision) for precision in precisions)
    errors = mx.stack([group_errors(sample, by_column, grid).sum() for grid in grids])
    return [error * float(mass[-1]) / 2 / _SAMPLED_ROWS for error in np.asarray(errors).tolist()]


def row_power(weight: mx.array) -> mx.array:
    """Each row's mean square. A table is never whole in float32."""
    powers = []
    for run in in_groups(len(weight), max(1, _WEIGHTS_AT_ONCE // weight.shape[1])):
        powers.append(mx.square(weight[run.start : run.stop].astype(mx.float32)).mean(1))
        mx.eval(powers[-1])
    return mx.concatenate(powers)


def allocate(
    options: Mapping[str, Sequence[Option]],
    budget: int,
    weights: Mapping[str, int],
    pinned: Mapping[str, Precision],
) -> dict[str, Precision]:
    """One option a layer, within `budget`, which must cover the smallest of each.

    A layer whose options all cost nothing was not priced: no token or no gradient reached it.
    That says nothing of its harm, so it gets the fewest bits that are not below the average.
    weights: how many each layer has. pinned: the layers without a choice, for that average.
    """
    unpriced = {path for path, layer in options.items() if not any(o.cost for o in layer)}
    if not unpriced:
        return _greedy(options, budget)

    def with_floor(bits: int, is_ceiling: bool) -> dict[str, list[Option]]:
        """Unpriced layers at these bits. Finer groups then take what the others leave."""
        return {
            path: [
                replace(o, cost=o.precision.group_size * _NEGLIGIBLE) if path in unpriced else o
                for o in layer
                if o.precision.bits == bits
                or (path not in unpriced and (o.precision.bits < bits or not is_ceiling))
            ]
            for path, layer in options.items()
        }

    affordable = [
        bits
        for bits in sorted({option.precision.bits for path in unpriced for option in options[path]})
        if sum(min(layer).size for layer in with_floor(bits, False).values()) <= budget
    ]
    for bits in affordable:
        chosen = _greedy(with_floor(bits, False), budget)
        if sum(weights[path] * (p.bits - bits) for path, p in {**pinned, **chosen}.items()) <= 0:
            return chosen
    return _greedy(with_floor(affordable[-1], True), budget)


def _greedy(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, Precision]:
    """From the smallest options, keep taking the upgrade that fits and saves most per byte."""
    chosen = {path: min(layer) for path, layer in options.items()}
    spare = budget - sum(option.size for option in chosen.values())
    upgrades: list[tuple[float, str, Option]] = []

    def offer(path: str) -> None:
        now = chosen[path]
        better = [o for o in options[path] if 0 < o.size - now.size <= spare and o.cost < now.cost]
        if better:
            rates = [((o.cost - now.cost) / (o.size - now.size), path, o) for o in better]
            heapq.heappush(upgrades, min(rates))

    for path in options:
        offer(path)
    while upgrades:
        _, path, option = heapq.heappop(upgrades)
        if option.size - chosen[path].size <= spare:
            spare -= option.size - chosen[path].size
            chosen[path] = option
        offer(path)
    return {path: option.precision for path, option in chosen.items()}
