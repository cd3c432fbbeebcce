"""Round linears by the methods that need no gradients: clipping, GPTQ and ADMM."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from distq.methods import admm, clipping, gptq
from distq.methods.cholesky import Factors, diagonal
from distq.methods.grid import Grid, Rounded, round_positions
from distq.methods.output_fisher import RowFeedback
from distq.settings import Precision, Recipe

WEIGHTS_AT_ONCE = 2**23
WEIGHTS_IN_A_SWEEP = 2**27  # far more, since each sweep over the columns has a fixed cost
_SEARCHES_IN_A_WAIT = 4
ROW_CHUNKS, _LEAST_CHUNK = 8, 48
REVISIONS, STEPS_THAT_REPLACE = 2, 12


@dataclass(frozen=True)
class Linear:
    """weight: (rows, inputs), or (experts, rows, inputs). output_fisher: (tiles, tile, tile)."""

    weight: mx.array
    precision: Precision
    output_fisher: mx.array | None = None

    @property
    def tile(self) -> int:
        """So many rows make up for one another's errors, and so must be rounded together."""
        return 1 if self.output_fisher is None else self.output_fisher.shape[-1]


@dataclass(frozen=True)
class Rounder:
    """dtype: the checkpoint's, in which every grid is held.

    finds_grids: the weights are on a grid already, as in a release of few bits.
    """

    recipe: Recipe
    dtype: mx.Dtype
    finds_grids: bool = False

    def calibrated(self, linears: dict[int, Linear], factors: Factors) -> dict[int, Rounded]:
        """Linears, or stacks of experts, that share their input and so their Hessian."""
        results: dict[int, Rounded] = {}
        for precision in sorted({linear.precision for linear in linears.values()}):
            alike = {i: one for i, one in linears.items() if one.precision == precision}
            together = self._together(list(alike.values()), precision, factors)
            results |= zip(alike, together, strict=True)
        steps = self.recipe.anneal_steps
        revised = [i for i, one in results.items() if steps and one.grid.is_affine]
        bands = admm.bands_of(factors.hessian) if revised else []
        for i in revised:
            given = linears[i].weight, results[i], factors.hessian, bands, linears[i].output_fisher
            results[i] = admm.revise(*given, steps, self.dtype)
        return results

    def nearest(self, linear: Linear, importance: mx.array | None = None) -> Rounded:
        """Round each weight by itself. importance: (inputs,), for clipping; by default even."""
        weight, done = linear.weight, []
        importance = mx.ones(weight.shape[-1]) if importance is None else importance
        for rows in _runs(weight, WEIGHTS_AT_ONCE):
            grid = self.grid(weight[..., rows, :], importance, linear.precision)
            done.append(round_positions(grid, grid.positions(weight[..., rows, :])))
            mx.eval(done[-1].arrays())
        return Rounded.join(done, weight.ndim - 2)

    def grid(self, weight: mx.array, importance: mx.array, precision: Precision) -> Grid:
        if self.finds_grids and precision.mode == "affine":
            return clipping.symmetric_range(weight, precision, self.dtype)
        if self.finds_grids or not self.recipe.range_search:
            return clipping.stock_range(weight, precision).through(self.dtype)
        runs = (weight[..., rows, :] for rows in _runs(weight, WEIGHTS_AT_ONCE))
        grids = []
        for number, run in enumerate(runs, 1):
            grids.append(clipping.search_range(run, importance, precision))
            if number % _SEARCHES_IN_A_WAIT == 0:
                mx.eval([(grid.scales, grid.biases) for grid in grids])
        scales = mx.concatenate([grid.scales for grid in grids], axis=-3)
        biases = mx.concatenate([grid.biases for grid in grids], axis=-3)
        return Grid(scales, biases, precision.bits, precision.mode).through(self.dtype)

    def importance(self, factors: Factors) -> mx.array:
        """(inputs,): the cost of a unit of squared error in each column."""
        return factors.importance if self.recipe.compensation else diagonal(factors.hessian)

    def _leaves_the_rest_to_admm(self, precision: Precision) -> bool:
        """ADMM ends as low from one plain sweep of GPTQ as from feedback by rows and revisions."""
        return self.recipe.anneal_steps >= STEPS_THAT_REPLACE and precision.mode == "affine"

    def _together(
        self, linears: list[Linear], precision: Precision, factors: Factors
    ) -> list[Rounded]:
        is_one_sided = all(x.output_fisher is None for x in linears)
        if is_one_sided or self._leaves_the_rest_to_admm(precision) or not self.recipe.compensation:
            weights = [linear.weight for linear in linears]
            rounded = self._rows(mx.concatenate(weights, axis=-2), precision, factors)
            return [rounded.rows(rows) for rows in spans(weights)]
        chunks = min(ROW_CHUNKS, -(-max(x.tile for x in linears) // _LEAST_CHUNK))
        feeds = [RowFeedback(x.weight, x.output_fisher, chunks) for x in linears]
        for _ in range(chunks):
            aims = [feed.next_aims() for feed in feeds]
            rounded = self._rows(mx.concatenate(aims, axis=-2), precision, factors)
            for feed, rows in zip(feeds, spans(aims), strict=True):
                feed.settle(rounded.rows(rows))
        return [feed.result() for feed in feeds]

    def _rows(self, weight: mx.array, precision: Precision, factors: Factors) -> Rounded:
        importance = self.importance(factors)[..., None, :]
        if not self.recipe.compensation:
            return self.nearest(Linear(weight, precision), importance)
        swept, is_last = [], not self._leaves_the_rest_to_admm(precision)
        revisions = REVISIONS * (is_last and precision.mode == "affine")
        for rows in _runs(weight, WEIGHTS_IN_A_SWEEP):
            some = weight[..., rows, :]
            swept.append(gptq.round_columns(some, factors, self.grid(some, importance, precision)))
            for _ in range(revisions):
                swept[-1] = gptq.revise(some, factors.hessian, swept[-1], self.dtype)
            mx.eval(swept[-1].arrays())
        return Rounded.join(swept, weight.ndim - 2)


def spans(arrays: Sequence[mx.array]) -> list[slice]:
    """Where each array's rows lie once they are concatenated."""
    edges = itertools.accumulate((array.shape[-2] for array in arrays), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _runs(weight: mx.array, most: int) -> list[slice]:
    """Even runs of rows, each with about `most` of the weights at most."""
    rows, count = weight.shape[-2], min(weight.shape[-2], -(-weight.size // most))
    return [slice(rows * run // count, rows * (run + 1) // count) for run in range(count)]
