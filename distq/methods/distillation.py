"""Distillation: with codes fixed, tune scales, biases and norms end to end on KL to the source.

After EfficientQAT (arXiv:2407.11062). The source's predictions are kept as their likeliest tokens,
and all others count as one. The rate falls with the root of the steps, and what is stored is a
running average of the variables (Shamir and Zhang, 2013), so the schedule needs no end date.

A group's gradient is mostly noise. So each row of groups, and each column, also has a gain that
they share, which is learnt from far fewer tokens.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from distq.backend import compute
from distq.methods import descent
from distq.methods.affine import unpack_codes
from distq.methods.grid import group_sums
from distq.methods.weights import Weights, to_float32

_LIKELIEST, _LEAST_MASS = 128, 1e-6
_RATES = {"stretch": 2e-3, "shift": 7e-4, "row": 6e-3, "column": 3e-3, "gain": 5e-4, "move": 5e-4}
_WARMING_STEPS, _STEADY_STEPS, _RECENCY, _MOMENTUM = 4, 64, 3, 0.8
Predictions = list[mx.array]  # the likeliest tokens and their probabilities: (tokens, 128) each


def predictions(logits: mx.array) -> Predictions:
    """logits: (tokens, vocabulary)."""

    def likeliest(xp: Any, logits: Any) -> list[Any]:
        count = min(_LIKELIEST, logits.shape[1])
        tokens = xp.argpartition(-logits, count - 1, axis=-1)[:, :count].astype(xp.int32)
        return [tokens, xp.exp(xp.take_along_axis(compute.log_softmax(xp, logits), tokens, -1))]

    return compute.by_rows(likeliest, logits)


def at_logits(logits: mx.array, wanted: Predictions) -> mx.array:
    """The gradient of each token's KL from the source's predictions: (tokens, vocabulary)."""

    def gradients(xp: Any, logits: Any, tokens: Any, source: Any) -> list[Any]:
        ours = xp.exp(logits - logits.max(-1, keepdims=True))
        ours = ours / ours.sum(-1, keepdims=True)
        own = xp.take_along_axis(ours, tokens, -1)
        rests = [xp.maximum(1 - top.sum(-1, keepdims=True), _LEAST_MASS) for top in (source, own)]
        return [ours * (1 - rests[0] / rests[1]), own - source]

    of_the_rest, of_the_likeliest = compute.by_rows(gradients, logits, *wanted)
    return mx.put_along_axis(of_the_rest, wanted[0], of_the_likeliest, -1)


def of_grid(of_weight: mx.array, packed: mx.array, groups: int) -> tuple[mx.array, mx.array]:
    """The gradients of a layer's scales and biases, from its weight's: (..., rows, groups)."""
    codes = unpack_codes(packed, 32 * packed.shape[-1] // of_weight.shape[-1])
    by_group = (mx.unflatten(one, -1, (groups, -1)) for one in (of_weight * codes, of_weight))
    of_scales, of_biases = (group_sums(one)[..., 0] for one in by_group)
    return of_scales, of_biases


@dataclass(frozen=True)
class Tuning:
    """One part's trained arrays. Its variables are changes to `start`, named "kind:name".

    start: scales, biases, norms and float routers, as stored. tops: by layer, its greatest code.
    moments: Adam's. steps: those taken since `begin`.
    """

    start: Weights
    tops: dict[str, int]
    variables: Weights
    average: Weights
    moments: dict[str, Weights]
    steps: int = 0

    @staticmethod
    def begin(start: Weights, tops: dict[str, int]) -> "Tuning":
        shapes: dict[str, tuple[int, ...]] = {}
        for path in tops:
            *stack, rows, groups = start[f"{path}.scales"].shape
            sizes = {"stretch": (rows, groups), "shift": (rows, groups)}
            sizes |= {"row": (rows, 1), "column": (1, groups)}
            shapes |= {f"{kind}:{path}": (*stack, *size) for kind, size in sizes.items()}
        for name in (name for name in start if name.endswith(".weight")):
            shapes[f"{'gain' if start[name].ndim == 1 else 'move'}:{name}"] = start[name].shape
        zeros = {name: mx.zeros(shape) for name, shape in shapes.items()}
        moments = {name: {"m": zero, "v": zero} for name, zero in zeros.items()}
        return Tuning(start, tops, zeros, zeros, moments)

    def arrays(self, variables: Weights) -> Weights:
        """`start` with these changes, in float32."""
        moved = {name: to_float32(array) for name, array in self.start.items()}
        for name, change in variables.items():
            kind, _, path = name.partition(":")
            if kind == "stretch":
                names = f"{path}.scales", f"{path}.biases"
                grid = moved[names[0]], moved[names[1]], self.tops[path]
                found = descent.stretched(*grid, change, variables[f"shift:{path}"])
                shared = variables[f"row:{path}"] + variables[f"column:{path}"]
                gain = 1 + shared / self.tops[path]  # so that one rate suits any number of bits
                moved |= {name: one * gain for name, one in zip(names, found, strict=True)}
            elif kind == "gain":
                moved[path] = moved[path] * (1 + change)
            elif kind == "move":  # each row by its own size
                sizes = mx.sqrt(mx.square(moved[path]).mean(-1, keepdims=True))
                moved[path] = moved[path] + change * sizes
        return moved

    def stored(self) -> Weights:
        """The average, as the checkpoint will hold it. A bias makes up for its scale's rounding."""
        moved = self.arrays(self.average)
        for path, top in self.tops.items():
            scales = moved[f"{path}.scales"]
            lost = scales - scales.astype(self.start[f"{path}.scales"].dtype)
            moved[f"{path}.biases"] = moved[f"{path}.biases"] + lost * (top / 2)
        return {name: array.astype(self.start[name].dtype) for name, array in moved.items()}

    def stepped(self, of_arrays: Weights, step: int, pace: float) -> "Tuning":
        """of_arrays: gradients, by name. step: its number in the whole of the training."""
        adam = descent.Adam(_MOMENTUM)
        gradients = descent.pull_back(self.arrays, self.variables, of_arrays)
        adam.state.update({name: dict(moments) for name, moments in self.moments.items()})
        adam.state["step"] = mx.array(self.steps, mx.uint64)
        pace *= min(1, (self.steps + 1) / _WARMING_STEPS) / (1 + step / _STEADY_STEPS) ** 0.5
        rates = {kind: pace * rate for kind, rate in _RATES.items()}
        variables = adam.stepped(self.variables, gradients, rates)
        share = (_RECENCY + 1) / (self.steps + _RECENCY + 1)
        average = {n: old + share * (variables[n] - old) for n, old in self.average.items()}
        moments = {name: adam.state[name] for name in variables}
        return Tuning(self.start, self.tops, variables, average, moments, self.steps + 1)
