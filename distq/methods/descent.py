"""What the gradient stages share: batches, averaged gradients, Adam, and tunable grids."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.methods.grid import Grid
from distq.methods.weights import Unpacked, Weights

# (weights, windows) -> the loss summed over their tokens, and how many tokens that is.
WindowLoss = Callable[[Weights, tuple[int, ...]], tuple[mx.array, int]]

_MOMENTUM, _VARIANCE_DECAY = 0.9, 0.99


def in_groups(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def batches(windows: int, size: int, seed: Sequence[int]) -> Iterator[range]:
    """Endless batches. Each is a run of consecutive windows, so it spreads evenly over ranks."""
    random = np.random.default_rng(seed)
    while True:
        for start in random.permutation(range(0, windows, size)):
            yield range(start, min(start + size, windows))


def mean_loss(
    loss: WindowLoss, weights: Weights, bundles: Sequence[tuple[int, ...]], cluster: Cluster
) -> float:
    """The loss per token over all ranks' windows. bundles: this rank's."""
    terms = (loss(weights, bundle) for bundle in bundles)
    sums = cluster.all_sum({"loss": total, "tokens": mx.array(float(n))} for total, n in terms)
    return float(sums["loss"] / sums["tokens"])


def mean_gradients(
    loss: WindowLoss,
    expand: Callable[[Weights], Weights],
    variables: Weights,
    batch: range,
    cluster: Cluster,
) -> Weights:
    """The gradient of the loss per token of a batch. `expand` turns variables into weights."""

    def of_window(window: int) -> tuple[Weights, int]:
        def window_loss(variables: Weights) -> tuple[mx.array, mx.array]:
            total, tokens = loss(expand(variables), (window,))
            return total, mx.array(tokens)

        (_, tokens), gradients = mx.value_and_grad(window_loss)(variables)
        mx.eval(gradients)
        return gradients, int(tokens)

    return average((of_window(w) for w in batch if cluster.owns(w)), cluster)


def pull_back(expand: Callable[[Weights], Weights], variables: Weights, pulls: Weights) -> Weights:
    """Gradients of the variables, from gradients of the weights that they expand to."""
    if not pulls:
        return {}

    def pulled_weights(*values: mx.array) -> list[mx.array]:
        weights = expand(dict(zip(variables, values, strict=True)))
        return [weights[name] for name in pulls]

    _, gradients = mx.vjp(pulled_weights, list(variables.values()), list(pulls.values()))
    mx.eval(gradients)
    return dict(zip(variables, gradients, strict=True))


def average(terms: Iterable[tuple[Weights, int]], cluster: Cluster) -> Weights:
    """Sum (gradients, tokens) and divide by all ranks' tokens: a mean of means would be wrong."""
    counts: list[int] = []

    def counted() -> Iterator[Weights]:
        for gradients, tokens in terms:
            counts.append(tokens)
            yield gradients

    sums = cluster.all_sum_coarsely(counted())
    tokens = sum(cluster.all_gather(sum(counts)))
    return {name: total / tokens for name, total in sums.items()}


@dataclass
class Adam:
    """Adam on float32 variables. A variable named "kind:path" moves at the rate of its kind."""

    steps: int = 0
    means: Weights = field(default_factory=dict)
    squares: Weights = field(default_factory=dict)

    def step(
        self, variables: Weights, gradients: Weights, rates: Mapping[str, float | mx.array]
    ) -> Weights:
        self.steps += 1
        unbias = (1 - _VARIANCE_DECAY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        unbias *= (1 - _MOMENTUM) / (1 - _VARIANCE_DECAY) ** 0.5
        stepped = dict(variables)
        for name, gradient in gradients.items():
            # Plain decayed sums; their usual (1 − decay) factors are folded into `unbias`.
            mean = self.means[name] = self.means.get(name, 0) * _MOMENTUM + gradient
            square = self.squares.get(name, 1e-30) * _VARIANCE_DECAY + mx.square(gradient)
            self.squares[name] = square
            stepped[name] = variables[name] - mean * mx.rsqrt(square) * (
                rates[name.partition(":")[0]] * unbias
            )
        mx.eval(stepped, self.means, self.squares)
        return stepped

    def keep(self, name: str, places: mx.array) -> None:
        """Follow a variable that has been cut down to some of its places."""
        if name in self.means:
            self.means[name] = self.means[name][places]
            self.squares[name] = self.squares[name][places]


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


def moved(unpacked: Unpacked, variables: Weights) -> Unpacked:
    """Grids stretch about their middle, and shift. A unit of either moves the ends by one code."""
    rounded = dict(unpacked.rounded)
    for path, start in unpacked.affine.items():
        grid = start.grid
        stretch = variables[f"stretch:{path}"] * grid.scales
        shift = variables[f"shift:{path}"] * grid.scales
        scales, biases = grid.scales + stretch * (2 / grid.top), grid.biases + shift - stretch
        rounded[path] = replace(start, grid=Grid(scales, biases, grid.bits))
    plain = {
        name: p * (1 + variables[f"gain:{name}"]) if f"gain:{name}" in variables else p
        for name, p in unpacked.plain.items()
    }
    return Unpacked(rounded, plain)
