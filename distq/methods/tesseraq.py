"""Tune a block's rounding against its output (TesseraQ, arXiv:2410.19103).

Each weight chooses between two codes: code = floor + h(ν). Twenty stages harden the choices
that are nearest to made, while Adam tunes the others with each group's scale and bias.

The paper's soft form has h(ν) = clip(1.2 · sigmoid(ν) − 0.1, 0, 1). After error compensation
the roundings cancel one another, which soft codes would undo, so from that start the forward
pass uses h(ν) = [ν > 0] with a straight-through gradient. A hardened choice moves
into the codes and stops being a variable, so it costs no more work or traffic.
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
# Hard codes move so slowly that only about this share lies within reach of a flip.
REACH_OF_HARD_CODES = 0.05
_QUANTILE_SAMPLE = 8191


@dataclass
class Rounding:
    """The tunable form of a part's weights. By layer path:

    codes: (weights,) uint8, final where hardened, and the floor where still soft.
    places: (soft,), the weights that the variables "lean:path" belong to.
    """

    start: Unpacked
    soft: bool
    codes: Weights
    places: Weights
    variables: Weights

    @staticmethod
    def begin(start: Unpacked, soft: bool) -> "Rounding":
        """A form that hardens to exactly `start`."""
        rounding = Rounding(start, soft, {}, {}, descent.grid_variables(start))
        for path, rounded in start.affine.items():
            codes = rounded.codes.astype(mx.float32).reshape(-1)
            offsets = mx.clip(rounded.offsets.astype(mx.float32).reshape(-1), -0.499, 0.499)
            floors = mx.clip(codes - (offsets < 0), 0, rounded.grid.top - 1)
            fraction = mx.clip(codes + offsets - floors, 0, 1)
            lean = mx.log((fraction + 0.1) / (1.1 - fraction)) if soft else fraction - 0.5
            rounding.codes[path] = floors.astype(mx.uint8)
            rounding.places[path] = mx.arange(codes.size)
            rounding.variables[f"lean:{path}"] = lean
        return rounding

    def expand(self, variables: Weights) -> Weights:
        unpacked = descent.moved(self.start, variables)
        weights = unpacked.expand()
        for path, rounded in unpacked.affine.items():
            lean = variables[f"lean:{path}"]
            up = mx.clip(1.2 * mx.sigmoid(lean) - 0.1, 0, 1) if self.soft else _step(lean)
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


def _step(lean: mx.array) -> mx.array:
    """[ν > 0], with the gradient of ν."""
    return mx.stop_gradient((lean > 0).astype(mx.float32)) + (lean - mx.stop_gradient(lean))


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
    soft: bool,
    cluster: Cluster,
) -> Iterator[Unpacked | None]:
    """Yields after each step: now and then finished weights to score, otherwise None."""
    rounding, adam = Rounding.begin(start, soft), descent.Adam()
    stage = -1
    for step in range(steps):
        if stage < (stage := step * len(SOFT_SHARES) // steps):
            rounding.harden(
                SOFT_SHARES[stage] * (1 if soft else REACH_OF_HARD_CODES), adam, cluster
            )
        gradients = descent.mean_gradients(
            loss, rounding.expand, rounding.variables, next(batches), cluster
        )
        rounding.variables = adam.step(rounding.variables, gradients, _rates(step, steps, soft))
        due = descent.check_is_due(step, steps, 1 if soft else HELD_OUT_CHECKS)
        yield rounding.finish() if due else None


def _rates(step: int, steps: int, soft: bool) -> dict[str, float]:
    """A short schedule needs higher rates to cover the same distance.

    Hard codes start at a local optimum, where a flip made on noise costs much, so they move slowly.
    """
    pace = (60 / max(steps, 20)) ** 0.5
    falling = pace * (1 - step / steps)
    lean = 0.012 * pace if soft else 0.001 * falling  # soft: about 1e-3 at the paper's length
    return {
        "lean": lean,
        "stretch": 0.003 * falling,
        "shift": 0.001 * falling,
        "gain": 0.001 * falling,
    }
