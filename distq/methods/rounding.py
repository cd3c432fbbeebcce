"""The gradient-free stages in their order, for linears that share one input."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from distq.cluster import Cluster
from distq.methods import annealing, awq, compensation
from distq.methods.correction import corrected
from distq.methods.factors import Factors, factorise
from distq.methods.grid import Grid, Rounded, round_positions, search_range, stock_range
from distq.methods.sensitivity import RowFeedback
from distq.methods.statistics import Observation, Statistics
from distq.settings import Precision, Recipe

WEIGHTS_AT_ONCE = 2**23
_ROW_CHUNKS, _LEAST_CHUNK = 8, 48
# Compensation does most of what AWQ would; smaller promises did not hold on held-out text.
_AWQ_MARGIN_WITH_COMPENSATION = 0.1
_DELICATE_CODES = 0.2  # from 5 bits in bfloat16, and at 8 bits in float16


@dataclass(frozen=True)
class Linear:
    """weight: (rows, inputs). output_gram: see `distq.methods.sensitivity`."""

    weight: mx.array
    precision: Precision
    output_gram: mx.array | None = None


@dataclass(frozen=True)
class Absorber:
    """What can take the inverse of an AWQ scale.

    channels: (inputs,), its channel behind each input.
    realise: the nearest scales that it can absorb exactly, given its stored dtype.
    grid: its own, if it is a linear that is already rounded.
    """

    channels: mx.array
    realise: Callable[[mx.array], mx.array]
    grid: Grid | None = None

    def is_delicate(self, dtype: mx.Dtype) -> bool:
        """Rounding its grid to the dtype once more would move its ends by much of a code."""
        return self.grid is not None and self.grid.top * mx.finfo(dtype).eps > _DELICATE_CODES


@dataclass(frozen=True)
class Rounder:
    recipe: Recipe
    dtype: mx.Dtype
    cluster: Cluster
    warn: Callable[[str], None]

    def factors(self, train: Statistics) -> Factors:
        factors = factorise(train.gram, self.cluster)
        if factors.gram is not train.gram:
            self.warn("its input statistics needed more damping")
        return factors

    def round_linears(
        self,
        linears: Sequence[Linear],
        train: Statistics,
        held_out: Iterable[Observation] | None,
        absorber: Absorber | None,
        factors: Factors | None = None,
    ) -> tuple[list[Rounded], mx.array]:
        """Returns each weight times the AWQ scales, rounded, and those scales: (inputs,).

        factors: those of `train`, if several calls share them.
        """
        factors = factors or self.factors(train)
        aims = [linear.weight for linear in linears]
        if self.recipe.correction and held_out is not None:
            stacked = corrected(mx.concatenate(aims), train, held_out, factors, self.cluster)
            mx.eval(stacked)
            aims = [stacked[rows] for rows in _spans(aims)]
            del stacked

        scales = mx.ones(train.gram.shape[0])
        if self.recipe.awq and absorber is not None:
            found = awq.search_scales(
                [(aim, linear.precision) for aim, linear in zip(aims, linears, strict=True)],
                self._importance(factors),
                absorber.channels,
                self._grid,
                _AWQ_MARGIN_WITH_COMPENSATION if self.recipe.compensation else 0,
                self.cluster,
                absorber.is_delicate(self.dtype),
            )
            if mx.any(found != 1):
                scales = absorber.realise(found)
                factors = factorise(factors.gram / scales / scales[:, None], self.cluster)
                aims = [aim * scales for aim in aims]
        scaled = [replace(one, weight=aim) for one, aim in zip(linears, aims, strict=True)]

        # Linears of one precision go through the column loop together.
        results: dict[int, Rounded] = {}
        for precision in sorted({linear.precision for linear in linears}):
            members = [i for i, linear in enumerate(linears) if linear.precision == precision]
            together = self._round_together([scaled[i] for i in members], precision, factors)
            results |= zip(members, together, strict=True)
        rounded = [results[i] for i in range(len(linears))]
        if self.recipe.anneal_steps:
            rounded = self._annealed(scaled, rounded, factors.gram)
        mx.eval([one.arrays() for one in rounded])
        return rounded, scales

    def _annealed(
        self, linears: list[Linear], rounded: list[Rounded], gram: mx.array
    ) -> list[Rounded]:
        """Tiles of rows are dealt out to the ranks."""
        bands, steps = annealing.column_bases(gram, self.cluster), self.recipe.anneal_steps
        tiles = [annealing.row_tiles(len(one.weight), one.output_gram) for one in linears]
        turns = itertools.count()
        mine: dict[str, mx.array] = {}
        for i, (linear, start) in enumerate(zip(linears, rounded, strict=True)):
            for tile, rows in enumerate(tiles[i]):
                if self.cluster.owns(next(turns)):
                    felt = None if linear.output_gram is None else linear.output_gram[tile]
                    weight = linear.weight[rows]
                    done = annealing.anneal(
                        weight, start.rows(rows), gram, bands, felt, steps, self.dtype
                    )
                    mine |= {f"{i} {tile} {key}": array for key, array in done.arrays().items()}
                    mx.eval(done.arrays())
        shared = self.cluster.share(mine)

        def whole(i: int, key: str) -> mx.array:
            return mx.concatenate([shared[f"{i} {tile} {key}"] for tile in range(len(tiles[i]))])

        return [
            Rounded.from_arrays({key: whole(i, key) for key in start.arrays()}, start.grid.bits)
            for i, start in enumerate(rounded)
        ]

    def _round_together(
        self, linears: list[Linear], precision: Precision, factors: Factors
    ) -> list[Rounded]:
        def round_rows(rows: mx.array, precision: Precision) -> Rounded:
            return self._round_rows(rows, precision, factors)

        if not self.recipe.compensation or all(x.output_gram is None for x in linears):
            weights = [linear.weight for linear in linears]
            rounded = self._shared_out(mx.concatenate(weights), precision, round_rows)
            return [rounded.rows(rows) for rows in _spans(weights)]
        chunks = min(_ROW_CHUNKS, -(-max(len(x.weight) for x in linears) // _LEAST_CHUNK))
        feeds = [RowFeedback(x.weight, x.output_gram, chunks, self.cluster) for x in linears]
        for _ in range(chunks):
            aims = [feed.next_aims() for feed in feeds]
            rounded = self._shared_out(mx.concatenate(aims), precision, round_rows)
            for feed, rows in zip(feeds, _spans(aims), strict=True):
                feed.settle(rounded.rows(rows))
        return [feed.result() for feed in feeds]

    def round_blind(self, weight: mx.array, precision: Precision) -> Rounded:
        """Round a weight whose inputs are unknown, such as a lookup table."""

        def round_rows(rows: mx.array, precision: Precision) -> Rounded:
            grid = self._grid(rows, mx.ones(rows.shape[1]), precision)
            return round_positions(grid, grid.positions(rows))

        return self._shared_out(weight, precision, round_rows)

    def _shared_out(
        self,
        weight: mx.array,
        precision: Precision,
        round_rows: Callable[[mx.array, Precision], Rounded],
    ) -> Rounded:
        """Each rank rounds its share of the rows, a bounded number at a time."""
        count, columns = weight.shape
        step = max(1, WEIGHTS_AT_ONCE // columns)
        parts = [Rounded.empty(columns, precision)]
        for piece in self.cluster.pieces(count):
            for start in range(piece.start, piece.stop, step):
                parts.append(round_rows(weight[start : min(start + step, piece.stop)], precision))
                mx.eval(parts[-1].arrays())
        whole = self.cluster.gather_rows(Rounded.join(parts).arrays())
        return Rounded.from_arrays(whole, precision.bits)

    def _round_rows(self, rows: mx.array, precision: Precision, factors: Factors) -> Rounded:
        grid = self._grid(rows, self._importance(factors), precision)
        if not self.recipe.compensation:
            return round_positions(grid, grid.positions(rows))
        rounded = compensation.round_with_compensation(rows, factors, grid)
        rounded = compensation.refit(rows, factors.gram, rounded, self.dtype)
        return compensation.polish(rows, factors.gram, rounded)

    def _grid(self, rows: mx.array, importance: mx.array, precision: Precision) -> Grid:
        if self.recipe.range_search:
            return search_range(rows, importance, precision).through(self.dtype)
        return stock_range(rows, precision).through(self.dtype)

    def _importance(self, factors: Factors) -> mx.array:
        return factors.importance if self.recipe.compensation else mx.diag(factors.gram)


def _spans(arrays: Sequence[mx.array]) -> list[slice]:
    """Where each array's rows lie once they are concatenated."""
    edges = itertools.accumulate((array.shape[0] for array in arrays), initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]
