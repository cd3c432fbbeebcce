"""Block fine-tuning: tune a block's float layers to make up for those that are already rounded.

As in QuIP# (arXiv:2402.04396). Asymmetric calibration fixes only what is linear in a layer's
inputs, while gradients also pass through the activation between two layers. Since the rounding
follows, they never undo GPTQ's work, as they do once every code is fixed.
"""

from collections.abc import Iterator, Sequence

import mlx.core as mx

from distq.methods import descent
from distq.methods.weights import Weights
from distq.settings import Recipe

_TOKENS_OF_A_CHANNEL = 16  # with fewer, SmolLM2 gains too little on fresh text for the time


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


def _rate(step: int, steps: int) -> float:
    return float(
        0.007 * (64 / max(steps, 64)) ** 0.35 * (1 - step / steps) * min(1, (step + 1) / 5)
    )
