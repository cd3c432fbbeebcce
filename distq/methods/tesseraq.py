"""TesseraQ: tune a block's rounding against its output (arXiv:2410.19103).

Each weight chooses between two codes: code = floor + h(ν), h(ν) = clip(1.2 · sigmoid(ν) − 0.1).
Twenty stages harden the choices that are most nearly made, while Adam tunes the others with each
group's scale and bias. A hardened choice stops being a variable, so it costs no more work.

That is the paper's form, for weights that were rounded to nearest. After GPTQ the roundings cancel
one another, and a code that flips does harm, so only the grids are tuned.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx
import numpy as np

from distq.methods import descent
from distq.methods.grid import Rounded, group_sums, no_offsets
from distq.methods.weights import Spread, Unpacked, Weights

SOFT_SHARES = (
    *(0.8, 0.65, 0.5, 0.43, 0.38, 0.34, 0.3, 0.27, 0.24, 0.21),
    *(0.18, 0.15, 0.12, 0.1, 0.08, 0.06, 0.04, 0.02, 0.01, 0.005),
)
HELD_OUT_CHECKS = 2
_WITH_FIXED_CODES = 2.5  # times the rates of the paper's form
_QUANTILE_SAMPLE = 8191


@dataclass(frozen=True)
class SoftRounding:
    """Which roundings are still open. The variables "lean:path" hold their ν. By layer path:

    codes: (weights,) uint8, final where hardened, and the floor where still soft.
    places: (soft,), the weights that the variables belong to.
    """

    start: Unpacked
    codes: Weights
    places: Weights

    @staticmethod
    def begin(start: Unpacked) -> tuple["SoftRounding", Weights]:
        """With variables that harden to exactly `start`."""
        codes, places, variables = {}, {}, descent.grid_variables(start)
        for path, rounded in start.affine.items():
            flat = rounded.codes.astype(mx.float32).reshape(-1)
            offsets = mx.clip(rounded.offsets.astype(mx.float32).reshape(-1), -0.499, 0.499)
            floors = mx.clip(flat - (offsets < 0), 0, rounded.grid.top - 1)
            fraction = mx.clip(flat + offsets - floors, 0, 1)
            codes[path], places[path] = floors.astype(mx.uint8), mx.arange(flat.size)
            variables[f"lean:{path}"] = mx.log((fraction + 0.1) / (1.1 - fraction))
        return SoftRounding(start, codes, places), variables

    def expand(self, variables: Weights) -> Weights:
        unpacked = descent.moved(self.start, variables)
        weights = unpacked.expand()
        for path, rounded in unpacked.affine.items():
            up = mx.clip(1.2 * mx.sigmoid(variables[f"lean:{path}"]) - 0.1, 0, 1)
            grid, codes = rounded.grid, self.codes[path].reshape(rounded.codes.shape)
            found = _weight(grid.scales, grid.biases, up, grid.grouped(codes), self.places[path])
            weights[f"{path}.weight"] = cast(Any, found)[0].reshape(codes.shape)
        return weights

    def hardened(
        self, variables: Weights, soft_share: float, spread: Spread
    ) -> tuple["SoftRounding", Weights]:
        """Fix all but the least decided roundings. Also returns which of each variable are left."""

        def masks_of(paths: list[str]) -> list[np.ndarray]:
            counts = {path: soft_share * self.codes[path].size for path in paths}
            return [_least_decided(variables[f"lean:{p}"], count) for p, count in counts.items()]

        codes, places, left = {}, {}, {}
        for path, mask in zip(self.codes, spread(masks_of, list(self.codes)), strict=True):
            lean = variables[f"lean:{path}"]
            stays = np.unpackbits(mask, count=lean.size)
            ups = (lean > 0).astype(mx.uint8) * mx.array(1 - stays)
            left[f"lean:{path}"] = kept = mx.array(np.flatnonzero(stays).astype(np.uint32))
            codes[path] = _raised(self.codes[path], self.places[path], ups)
            places[path] = self.places[path][kept]
            mx.eval(codes[path], places[path])
        return SoftRounding(self.start, codes, places), left

    def finish(self, variables: Weights) -> Unpacked:
        """Round whatever is still soft."""
        unpacked, hard = descent.moved(self.start, variables), {}
        for path, rounded in unpacked.affine.items():
            ups = (variables[f"lean:{path}"] > 0).astype(mx.uint8)
            codes = _raised(self.codes[path], self.places[path], ups).reshape(rounded.codes.shape)
            hard[path] = Rounded(rounded.grid, codes, no_offsets(codes.shape))
        return Unpacked(unpacked.rounded | hard, unpacked.plain)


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


def _least_decided(lean: mx.array, count: float) -> np.ndarray:
    """About `count` of the variables, as packed bits. A sample gives the cut; sorting is slow."""
    doubt = np.abs(np.asarray(lean))
    cut = np.inf
    if count < doubt.size:
        sample = doubt[np.arange(_QUANTILE_SAMPLE) * 2654435761 % doubt.size]
        cut = np.sort(sample)[int(count / doubt.size * _QUANTILE_SAMPLE)]
    return np.packbits(doubt < cut)


def tune(
    start: Unpacked, gradients: descent.Gradients, steps: int, spread: Spread
) -> Iterator[Unpacked | None]:
    """Yields after each step: at the end finished weights to score, and otherwise None."""
    (rounding, variables), adam, stage = SoftRounding.begin(start), descent.Adam(), -1
    for step in range(steps):
        if stage < (stage := step * len(SOFT_SHARES) // steps):
            rounding, left = rounding.hardened(variables, SOFT_SHARES[stage], spread)
            for name, kept in left.items():
                variables[name] = variables[name][kept]
                adam.state[name] = {k: a[kept] for k, a in adam.state.get(name, {}).items()}
        variables = adam.stepped(
            variables, gradients(rounding.expand, variables), _rates(step, steps)
        )
        yield rounding.finish(variables) if step + 1 == steps else None


def tune_grids(
    start: Unpacked, gradients: descent.Gradients, steps: int
) -> Iterator[Unpacked | None]:
    """As `tune`, with the codes fixed. It has weights to score halfway too."""
    variables, adam = descent.grid_variables(start), descent.Adam()
    for step in range(steps):
        found = gradients(lambda some: descent.moved(start, some).expand(), variables)
        pace = _WITH_FIXED_CODES * min(1, (step + 1) / 5)  # Adam's first steps are the largest
        rates = {kind: pace * rate for kind, rate in _rates(step, steps).items()}
        variables = adam.stepped(variables, found, rates)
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
