"""Tune the layers of a block that are still float, so that they make up for those that are not.

As in QuIP# (arXiv:2402.04396). Correction mends what is linear in a layer's inputs, and gradients
also reach what only the activation between two layers can mend. Since rounding follows, they never
fight compensation, as they do once every code is fixed.
"""

import math
from collections.abc import Iterator, Sequence

import mlx.core as mx

from distq.cluster import Cluster
from distq.methods import descent
from distq.methods.weights import Weights
from distq.settings import Recipe

_TOKENS_OF_A_CHANNEL = 16  # with fewer, the gain on fresh text is too small for the time


def steps_of(
    recipe: Recipe, inputs: Sequence[int], has_experts: bool, tokens_in_a_step: int, tokens: int
) -> int:
    """How many of a block's gradient steps mend its last two sets. The rest tune its grids.

    inputs: of each of its sets, in order.
    """
    if len(inputs) < 2 or has_experts or not (recipe.compensation and recipe.correction):
        return 0
    steps = 3 * recipe.tesseraq_steps // 4
    fresh = min(steps * tokens_in_a_step, tokens)
    return steps * (fresh >= _TOKENS_OF_A_CHANNEL * max(inputs[-2:]))


def mend(
    start: Weights, loss: descent.WindowLoss, batches: Iterator[range], steps: int, cluster: Cluster
) -> Iterator[Weights]:
    """Yields the weights after each step. A row moves in proportion to its size."""
    units = {name: mx.sqrt(mx.square(w).mean(-1, keepdims=True)) for name, w in start.items()}
    weights, adam = dict(start), descent.Adam()
    del start
    for step in range(steps):
        gradients = descent.mean_gradients(loss, dict, weights, next(batches), cluster)
        rate = _rate(step, steps)
        weights = adam.step(weights, gradients, {name: rate * units[name] for name in weights})
        yield weights


def _rate(step: int, steps: int) -> float:
    return 0.007 * math.pow(64 / max(steps, 64), 0.35) * (1 - step / steps) * min(1, (step + 1) / 5)
