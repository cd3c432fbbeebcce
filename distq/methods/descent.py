"""What the gradient methods share: minibatches, Adam, and grids that can be tuned."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np
from mlx import optimizers

from distq.methods.grid import Grid
from distq.methods.weights import Unpacked, Weights

Expand = Callable[[Weights], Weights]  # from variables to the weights that they stand for
Gradients = Callable[[Expand, Weights], Weights]  # of the variables, on the next minibatch


def minibatches(windows: int, size: int, seed: Sequence[int]) -> Iterator[range]:
    """Without end. Each is a run of consecutive windows, so it spreads evenly over ranks."""
    random = np.random.default_rng(seed)
    while True:
        for start in random.permutation(range(0, windows, size)):
            yield range(start, min(start + size, windows))


def pull_back(expand: Expand, variables: Weights, of_weights: Weights) -> Weights:
    """Gradients of the variables, from gradients of the weights that they expand to."""
    if not of_weights:
        return {}

    def weights_of(*values: mx.array) -> list[mx.array]:
        weights = expand(dict(zip(variables, values, strict=True)))
        return [weights[name] for name in of_weights]

    _, gradients = mx.vjp(weights_of, list(variables.values()), list(of_weights.values()))
    mx.eval(gradients)
    return dict(zip(variables, gradients, strict=True))


class Adam(optimizers.Adam):
    """MLX's, on float32 variables. A variable named "kind:path" moves at the rate of its kind."""

    def __init__(self, momentum: float = 0.9) -> None:
        # A gradient per token can be far below the usual eps.
        super().__init__(1.0, [momentum, 0.99], eps=1e-15, bias_correction=True)

    def stepped(
        self, variables: Weights, gradients: Weights, rates: Mapping[str, float | mx.array]
    ) -> Weights:
        self.init(gradients)  # an expert may get its first gradient at any step
        moves = self.apply_gradients(gradients, dict.fromkeys(gradients, 0))
        moved = {n: variables[n] + move * rates[n.partition(":")[0]] for n, move in moves.items()}
        mx.eval(moved, self.state)
        return variables | moved


def check_is_due(step: int, steps: int, checks: int) -> bool:
    """True after `checks` evenly spaced steps, the last step among them."""
    return (step + 1) * checks // steps > step * checks // steps


def grid_variables(unpacked: Unpacked) -> Weights:
    """Zeroed changes to each grid and each norm, in units that let one rate suit all layers."""
    variables = {
        f"{kind}:{path}": mx.zeros_like(rounded.grid.scales)
        for path, rounded in unpacked.affine.items()
        for kind in ("stretch", "shift")
    }
    gains = [name for name, p in unpacked.plain.items() if p.ndim == 1 and name.endswith(".weight")]
    return variables | {f"gain:{name}": mx.zeros_like(unpacked.plain[name]) for name in gains}


def stretched(
    scales: mx.array, biases: mx.array, top: int, stretch: mx.array, shift: mx.array
) -> tuple[mx.array, mx.array]:
    """New scales and biases. A unit of stretch or of shift moves a grid's ends by one code."""
    return scales + stretch * scales * (2 / top), biases + shift * scales - stretch * scales


def moved(unpacked: Unpacked, variables: Weights) -> Unpacked:
    """Apply `grid_variables`."""
    rounded = dict(unpacked.rounded)
    for path, start in unpacked.affine.items():
        grid, changes = start.grid, (variables[f"{kind}:{path}"] for kind in ("stretch", "shift"))
        found = stretched(grid.scales, grid.biases, grid.top, *changes)
        rounded[path] = replace(start, grid=Grid(*found, grid.bits))
    plain = {
        name: p * (1 + variables[f"gain:{name}"]) if f"gain:{name}" in variables else p
        for name, p in unpacked.plain.items()
    }
    return Unpacked(rounded, plain)
