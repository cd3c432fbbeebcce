"""Block fine-tuning: tune a block's float layers to make up for those that are already rounded.

As in QuIP# (arXiv:2402.04396). Asymmetric calibration fixes only what is linear in a layer's
inputs, while gradients also pass through the activation between two layers. Since the rounding
follows, they never undo GPTQ's work, as they do once every code is fixed.
"""

import math
from collections.abc import Iterator, Sequence

import mlx.core as mx

from distq.methods import descent
from distq.methods.weights import Weights
from distq.settings import Recipe

_TOKENS_OF_A_CHANNEL = 16  # with fewer, SmolLM2 gains too little on fresh text for the time
TRIED_SHARES = (0, 0.5, 1)


def steps_of(recipe: Recipe, inputs: Sequence[int], tokens_in_a_step: int, tokens: int) -> int:
    """How many of a dense block's gradient steps fine-tune it. The rest tune its grids.

    inputs: the width of each set of linears that share an input, in order. The last two are tuned.
    """
    if len(inputs) < 2 or not (recipe.compensation and recipe.correction):
        return 0
    steps = 3 * recipe.tesseraq_steps // 4
    fresh = min(steps * tokens_in_a_step, tokens)
    return steps * (fresh >= _TOKENS_OF_A_CHANNEL * max(inputs[-2:]))


def tune(weights: Weights, gradients: descent.Gradients, steps: int) -> Iterator[Weights]:
    """Yields the weights, each (rows, inputs), after each step. A row moves by its own size."""
    units = {name: mx.sqrt(mx.square(w).mean(-1, keepdims=True)) for name, w in weights.items()}
    adam = descent.Adam()
    for step in range(steps):
        rate = _rate(step, steps)
        rates = {name: rate * unit for name, unit in units.items()}
        weights = adam.stepped(weights, gradients(dict, weights), rates)
        yield weights


def part_way(start: Weights, tuned: Weights, share: float) -> Weights:
    found = {name: w + share * (tuned[name] - w) if share else w for name, w in start.items()}
    mx.eval(found)
    return found


def best_share(at_start: float, halfway: float, at_end: float) -> float:
    """Of the tuning's change, from 0 to 1, by the held-out losses at `TRIED_SHARES`.

    The loss is near a parabola in it: the gain grows with the share, and the steps' noise with
    its square. So a tuning that does harm as a whole still helps in part.
    """
    if not (math.isfinite(halfway + at_end) and min(halfway, at_end) < at_start):
        return 0
    curvature = 2 * (at_start + at_end) - 4 * halfway
    return min((at_start - at_end + curvature) / (2 * curvature), 1) if curvature > 0 else 1


def _rate(step: int, steps: int) -> float:
    return float(
        0.007 * (64 / max(steps, 64)) ** 0.35 * (1 - step / steps) * min(1, (step + 1) / 5)
    )
