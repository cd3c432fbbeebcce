"""Tune a block's rounding against its output (TesseraQ, arXiv:2410.19103).

Each weight chooses between two codes: code = floor + h(ν). Twenty stages harden the choices
that are nearest to made, while Adam tunes the others with each group's scale and bias.

Here h(ν) = clip(1.2 · sigmoid(ν) − 0.1, 0, 1). A hardened choice moves into the codes and stops
being a variable, so it costs no more work or traffic.

That is the paper's form, for weights that were rounded to nearest. After error compensation the
roundings cancel one another, and a code that flips does harm. From that start the gradients go to
`mending` before the rounding, and afterwards to the grids alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.methods import descent
from distq.methods.grid import Rounded, group_sums, no_offsets
from distq.methods.weights import Unpacked, Weights

SOFT_SHARES = (
    *(0.8, 0.65, 0.5, 0.43, 0.38, 0.34, 0.3, 0.27, 0.24, 0.21),
    *(0.18, 0.15, 0.12, 0.1, 0.08, 0.06, 0.04, 0.02, 0.01, 0.005),
)
HELD_OUT_CHECKS = 2
_WITH_FIXED_CODES = 2.5  # times the rates of the paper's form
_QUANTILE_SAMPLE = 8191


@dataclass
class Rounding:
    """The tunable form of a part's weights. By layer path:

    codes: (weights,) uint8, final where hardened, and the floor where still soft.
    places: (soft,), the weights that the variables "lean:path" belong to.
    """

    start: Unpacked
    codes: Weights
    places: Weights
    variables: Weights

    @staticmethod
    def begin(start: Unpacked) -> "Rounding":
        """A form that hardens to exactly `start`."""
        rounding = Rounding(start, {}, {}, descent.grid_variables(start))
        for path, rounded in start.affine.items():
            codes = rounded.codes.astype(mx.float32).reshape(-1)
            offsets = mx.clip(rounded.offsets.astype(mx.float32).reshape(-1), -0.499, 0.499)
            floors = mx.clip(codes - (offsets < 0), 0, rounded.grid.top - 1)
            fraction = mx.clip(codes + offsets - floors, 0, 1)
            lean = mx.log((fraction + 0.1) / (1.1 - fraction))
            rounding.codes[path] = floors.astype(mx.uint8)
            rounding.places[path] = mx.arange(codes.size)
            rounding.variables[f"lean:{path}"] = lean
        return rounding

    def expand(self, variables: Weights) -> Weights:
        unpacked = descent.moved(self.start, variables)
        weights = unpacked.expand()
        for path, rounded in unpacked.affine.items():
            lean = variables[f"lean:{path}"]
            up = mx.clip(1.2 * mx.sigmoid(lean) - 0.1, 0, 1)
            grid, codes = rounded.grid, self.codes[path].reshape(rounded.codes.shape)
            found = _weight(grid.scales, grid.biases, up, grid.grouped(codes), self.places[path])
            weights[f"{path}.weight"] = cast(Any, found)[0].reshape(codes.shape)
        return weights

    def harden(self, soft_share: float, adam: descent.Adam, cluster: Cluster) -> None:
        """Fix all but the least decided variables, which one rank picks for each layer."""
        masks = cluster.share(
            {
                path: _least_decided(self.variables[f"lean:{path}"], soft_share * codes.size)
                for turn, (path, codes) in enumerate(self.codes.items())
                if cluster.owns(turn)
            }
        )
        for path, mask in masks.items():
            name = f"lean:{path}"
            lean = self.variables[name]
            stays = np.unpackbits(np.asarray(mask), count=lean.size)
            ups = (lean > 0).astype(mx.uint8) * mx.array(1 - stays)
            kept = mx.array(np.flatnonzero(stays).astype(np.uint32))
            self.codes[path] = _raised(self.codes[path], self.places[path], ups)
            self.places[path], self.variables[name] = self.places[path][kept], lean[kept]
            adam.keep(name, kept)
            mx.eval(self.codes[path], self.places[path], self.variables[name])

    def finish(self) -> Unpacked:
        """Round whatever is still soft."""
        unpacked = descent.moved(self.start, self.variables)
        for path, rounded in unpacked.affine.items():
            ups = (self.variables[f"lean:{path}"] > 0).astype(mx.uint8)
            codes = _raised(self.codes[path], self.places[path], ups).reshape(rounded.codes.shape)
            unpacked.rounded[path] = Rounded(rounded.grid, codes, no_offsets(codes.shape))
        return unpacked


def _raised(codes: mx.array, places: mx.array, ups: mx.array) -> mx.array:
    flat = codes.reshape(-1).astype(ups.dtype)
    if ups.size:
        flat = flat + ups if ups.size == flat.size else flat.at[places].add(ups)
    return flat.reshape(codes.shape)


@mx.custom_function
def _weight(
    scales: mx.array, biases: mx.array, ups: mx.array, floors: mx.array, places: mx.array
) -> tuple[mx.array, mx.array]:
    """The weight and its codes: (rows, groups, size). The gradient touches only soft places."""
    codes = _raised(floors, places, ups)
    return codes * scales + biases, codes


@_weight.vjp
def _(
    primals: tuple[mx.array, ...], pulls: tuple[mx.array, ...], outputs: tuple[mx.array, ...]
) -> tuple[mx.array, ...]:
    (scales, _, _, floors, places), pull = primals, pulls[0]
    of_ups = pull.reshape(-1)[places] * scales.reshape(-1)[places // pull.shape[-1]]
    return group_sums(pull * outputs[1]), group_sums(pull), of_ups, floors, places


def _least_decided(lean: mx.array, count: float) -> mx.array:
    """About `count` of the variables, as packed bits. A sample gives the cut; sorting is slow."""
    doubt = np.abs(np.asarray(lean))
    cut = np.inf
    if count < doubt.size:
        sample = doubt[np.arange(_QUANTILE_SAMPLE) * 2654435761 % doubt.size]
        cut = np.sort(sample)[int(count / doubt.size * _QUANTILE_SAMPLE)]
    return mx.array(np.packbits(doubt < cut))


def tune(
    start: Unpacked,
    loss: descent.WindowLoss,
    batches: Iterator[range],
    steps: int,
    cluster: Cluster,
) -> Iterator[Unpacked | None]:
    """Yields after each step: at the end finished weights to score, and otherwise None."""
    rounding, adam = Rounding.begin(start), descent.Adam()
    stage = -1
    for step in range(steps):
        if stage < (stage := step * len(SOFT_SHARES) // steps):
            rounding.harden(SOFT_SHARES[stage], adam, cluster)
        gradients = descent.mean_gradients(
            loss, rounding.expand, rounding.variables, next(batches), cluster
        )
        rounding.variables = adam.step(rounding.variables, gradients, _rates(step, steps))
        yield rounding.finish() if step + 1 == steps else None


def tune_grids(
    start: Unpacked,
    loss: descent.WindowLoss,
    batches: Iterator[range],
    steps: int,
    cluster: Cluster,
) -> Iterator[Unpacked | None]:
    """As `tune`, with the codes fixed."""
    variables, adam = descent.grid_variables(start), descent.Adam()

    def expand(variables: Weights) -> Weights:
        return descent.moved(start, variables).expand()

    for step in range(steps):
        gradients = descent.mean_gradients(loss, expand, variables, next(batches), cluster)
        pace = _WITH_FIXED_CODES * min(1, (step + 1) / 5)  # Adam's first steps are the wildest
        rates = {kind: pace * rate for kind, rate in _rates(step, steps).items()}
        variables = adam.step(variables, gradients, rates)
        due = descent.check_is_due(step, steps, HELD_OUT_CHECKS)
        yield descent.moved(start, variables) if due else None


def _rates(step: int, steps: int) -> dict[str, float]:
    """A short schedule needs higher rates to cover the same distance."""
    pace = (60 / max(steps, 20)) ** 0.5
    falling = pace * (1 - step / steps)
    return {
        "lean": 0.012 * pace,  # about 1e-3 at the paper's length
        "stretch": 0.003 * falling,
        "shift": 0.001 * falling,
        "gain": 0.001 * falling,
    }
