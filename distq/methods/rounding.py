"""The gradient-free stages in their order, for linears that share one input."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import mlx.core as mx

from distq.cluster import Cluster
from distq.methods import annealing, awq, compensation
from distq.methods.correction import corrected
from distq.methods.factors import Factors, diagonal, factorise
from distq.methods.grid import Grid, Rounded, no_offsets, round_positions, search_range, stock_range
from distq.methods.owners import Deal, Linear, parts, spans
from distq.methods.sensitivity import RowFeedback
from distq.methods.statistics import Observation, Statistics
from distq.settings import Precision, Recipe

WEIGHTS_AT_ONCE = 2**23
WEIGHTS_IN_A_SWEEP = 2**27  # far more, since each sweep over the columns has a fixed cost
ROW_CHUNKS, _LEAST_CHUNK = 8, 48
_REVISIONS = 2
# Compensation does most of what AWQ would; smaller promises did not hold on held-out text.
_AWQ_MARGIN_WITH_COMPENSATION = 0.1
_DELICATE_CODES = 0.2  # from 5 bits in bfloat16, and at 8 bits in float16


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
    """Statistics and factors are None on a rank that has none of the rows."""

    recipe: Recipe
    dtype: mx.Dtype
    cluster: Cluster
    warn: Callable[[str], None]

    def factors(self, gram: mx.array | None) -> Factors | None:
        """If this fails on any rank, it fails on all."""
        factors, failure = None, None
        try:
            factors = None if gram is None else factorise(gram)
        except FloatingPointError as error:
            failure = error
        for failure_of_any in filter(None, self.cluster.all_gather(failure)):
            raise failure_of_any
        if factors and factors.gram is not gram:
            self.warn("its input statistics needed more damping")
        return factors

    def round_linears(
        self,
        linears: Sequence[Linear],
        train: Statistics | None,
        held_out: Iterable[Observation] | None,
        absorber: Absorber | None,
        factors: Factors | None = None,
    ) -> tuple[list[Rounded], mx.array]:
        """Returns each weight times the AWQ scales, rounded, and those scales: (inputs,).

        factors: those of `train`, if several calls share them.
        """
        cluster, deal = self.cluster, Deal.of(linears, self.cluster.shares)
        own, inputs, aims = deal.rows[cluster.rank], linears[0].weight.shape[1], None
        factors = factors or self.factors(train.gram if train else None)
        if self.recipe.correction and held_out is not None:
            stacked = mx.concatenate([linear.weight for linear in linears])
            aims = corrected(stacked, own, train, held_out, factors, cluster)
            del stacked
            mx.eval(aims)
        mine = parts(linears, own, aims)
        del aims

        scales = mx.ones(inputs)
        if self.recipe.awq and absorber:
            scales = self._awq_scales(linears, factors, absorber)
        if mx.any(scales != 1):
            factors = self.factors(factors.gram / scales / scales[:, None] if factors else None)
            mine = {i: replace(one, weight=one.weight * scales) for i, one in mine.items()}

        rounded = self._by_precision(mine, factors) if factors else {}
        if steps := self.recipe.anneal_steps:
            gram = factors.gram if factors else None
            bands = annealing.column_bases(gram, inputs, deal.owners, cluster)
            for i, one in _affine(mine).items():
                assert gram is not None
                rows = annealing.row_bases(one.output_gram)
                rounded[i] = annealing.anneal(
                    one.weight, rounded[i], gram, bands, rows, steps, self.dtype
                )
        return self._gathered(rounded, linears), scales

    def aims(
        self, linears: Sequence[Linear], train: Statistics | None, held_out: Iterable[Observation]
    ) -> list[mx.array]:
        """Each weight, corrected and not rounded."""
        own = Deal.of(linears, self.cluster.shares).rows[self.cluster.rank]
        weights = [x.weight for x in linears]
        factors = self.factors(train.gram if train else None)
        mine = corrected(mx.concatenate(weights), own, train, held_out, factors, self.cluster)
        whole = self.cluster.gather_rows({"aims": mine})["aims"]
        return [whole[rows] for rows in spans(weights)]

    def round_stacks(self, stacks: Sequence[Linear], factors: Factors) -> list[Rounded]:
        """Layers of experts that share their input, all as one batch on this rank."""
        rounded = self._by_precision(dict(enumerate(stacks)), factors)
        if (steps := self.recipe.anneal_steps) and all(r.grid.is_affine for r in rounded.values()):
            annealed: list[list[Rounded]] = [[] for _ in stacks]
            rows = [annealing.row_bases(stack.output_gram) for stack in stacks]
            for expert, gram in enumerate(factors.gram):
                bands = annealing.column_bases(gram, len(gram), [0], self.cluster)
                for i, stack in enumerate(stacks):
                    weight, start = stack.weight[expert], rounded[i].changed(itemgetter(expert))
                    done = annealing.anneal(weight, start, gram, bands, rows[i], steps, self.dtype)
                    annealed[i].append(done.changed(itemgetter(None)))
            return [Rounded.join(experts) for experts in annealed]
        return [rounded[i] for i in range(len(stacks))]

    def round_blind(self, weight: mx.array, precision: Precision) -> Rounded:
        """Round a weight whose inputs are unknown, such as a lookup table."""
        linears, everywhere = [Linear(weight, precision)], mx.ones(weight.shape[-1])
        if not self.recipe.range_search or self.cluster.size == 1:  # quicker to do than to send
            return self._nearest(weight, everywhere, precision)
        own = Deal.of(linears, self.cluster.shares).rows[self.cluster.rank]
        mine = parts(linears, own, None).items()
        rounded = {i: self._nearest(one.weight, everywhere, precision) for i, one in mine}
        return self._gathered(rounded, linears)[0]

    def _awq_scales(
        self, linears: Sequence[Linear], factors: Factors | None, absorber: Absorber
    ) -> mx.array:
        def importance() -> dict[str, mx.array]:
            assert factors is not None
            return {"of columns": self._importance(factors)}

        found = awq.search_scales(
            [(linear.weight, linear.precision) for linear in linears],
            self.cluster.lead_arrays(importance)["of columns"],
            absorber.channels,
            self._grid,
            _AWQ_MARGIN_WITH_COMPENSATION if self.recipe.compensation else 0,
            self.cluster,
            absorber.is_delicate(self.dtype),
        )
        return absorber.realise(found) if mx.any(found != 1) else found

    def _gathered(self, mine: dict[int, Rounded], linears: Sequence[Linear]) -> list[Rounded]:
        """Every rank's rows. Offsets are large, and only TesseraQ reads them."""
        arrays = {}
        for i, linear in enumerate(linears):
            rounded = mine.get(i) or Rounded.empty(linear.weight.shape[1], linear.precision)
            for key, array in rounded.arrays().items():
                if key != "offsets" or self.recipe.tesseraq_steps:
                    arrays[f"{i} {key}"] = array
        whole = self.cluster.gather_rows(arrays)
        return [
            Rounded(
                Grid(
                    whole[f"{i} scales"],
                    whole[f"{i} biases"],
                    linear.precision.bits,
                    linear.precision.mode,
                ),
                whole[f"{i} codes"],
                whole.get(f"{i} offsets", no_offsets(linear.weight.shape)),
            )
            for i, linear in enumerate(linears)
        ]

    def _by_precision(self, linears: dict[int, Linear], factors: Factors) -> dict[int, Rounded]:
        """Linears of one precision go through the column loop together."""
        results: dict[int, Rounded] = {}
        for precision in sorted({linear.precision for linear in linears.values()}):
            alike = {i: one for i, one in linears.items() if one.precision == precision}
            together = self._round_together(list(alike.values()), precision, factors)
            results |= zip(alike, together, strict=True)
        return results

    def _round_together(
        self, linears: list[Linear], precision: Precision, factors: Factors
    ) -> list[Rounded]:
        if not self.recipe.compensation or all(x.output_gram is None for x in linears):
            weights = [linear.weight for linear in linears]
            rounded = self._round_rows(mx.concatenate(weights, axis=-2), precision, factors)
            return [rounded.rows(rows) for rows in spans(weights)]
        chunks = min(ROW_CHUNKS, -(-max(x.tile for x in linears) // _LEAST_CHUNK))
        feeds = [RowFeedback(x.weight, x.output_gram, chunks) for x in linears]
        for _ in range(chunks):
            aims = [feed.next_aims() for feed in feeds]
            rounded = self._round_rows(mx.concatenate(aims, axis=-2), precision, factors)
            for feed, rows in zip(feeds, spans(aims), strict=True):
                feed.settle(rounded.rows(rows))
        return [feed.result() for feed in feeds]

    def _round_rows(self, weight: mx.array, precision: Precision, factors: Factors) -> Rounded:
        importance = self._importance(factors)[..., None, :]
        if not self.recipe.compensation:
            return self._nearest(weight, importance, precision)
        swept = []
        for rows in _runs(weight.shape[-2], weight.size, WEIGHTS_IN_A_SWEEP):
            some = weight[..., rows, :]
            grid = self._grid(some, importance, precision)
            rounded = compensation.round_with_compensation(some, factors, grid)
            for _ in range(_REVISIONS * grid.is_affine):
                rounded = compensation.revise(some, factors.gram, rounded, self.dtype)
            swept.append(rounded)
            del rounded
            mx.eval(swept[-1].arrays())
        return Rounded.join(swept, weight.ndim - 2)

    def _nearest(self, weight: mx.array, importance: mx.array, precision: Precision) -> Rounded:
        done = []
        for rows in _runs(weight.shape[-2], weight.size, WEIGHTS_AT_ONCE):
            grid = self._grid(weight[..., rows, :], importance, precision)
            done.append(round_positions(grid, grid.positions(weight[..., rows, :])))
            mx.eval(done[-1].arrays())
        return Rounded.join(done, weight.ndim - 2)

    def _grid(self, weight: mx.array, importance: mx.array, precision: Precision) -> Grid:
        if not self.recipe.range_search:
            return stock_range(weight, precision).through(self.dtype)
        runs = _runs(weight.shape[-2], weight.size, WEIGHTS_AT_ONCE)
        grids = [search_range(weight[..., rows, :], importance, precision) for rows in runs]
        scales = mx.concatenate([grid.scales for grid in grids], axis=-3)
        biases = mx.concatenate([grid.biases for grid in grids], axis=-3)
        return Grid(scales, biases, precision.bits, precision.mode).through(self.dtype)

    def _importance(self, factors: Factors) -> mx.array:
        return factors.importance if self.recipe.compensation else diagonal(factors.gram)


def _affine(linears: dict[int, Linear]) -> dict[int, Linear]:
    return {i: one for i, one in linears.items() if one.precision.mode == "affine"}


def _runs(rows: int, weights: int, most: int) -> list[slice]:
    """Even runs of rows, each with about `most` of the weights at most."""
    count = min(rows, -(-weights // most))
    return [slice(rows * run // count, rows * (run + 1) // count) for run in range(count)]
