"""Which rank rounds which rows of linears that share an input."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from distq.settings import Precision

# With fewer, sending a rank the Gram takes longer than the rounding that it would spare the others.
LEAST_ROWS = 256


@dataclass(frozen=True)
class Linear:
    """weight: (rows, inputs), or a stack. output_gram: see `distq.methods.sensitivity`."""

    weight: mx.array
    precision: Precision
    output_gram: mx.array | None = None

    @property
    def tile(self) -> int:
        """So many rows make up for one another's errors, and so stay on one rank."""
        return 1 if self.output_gram is None else self.output_gram.shape[-1]


@dataclass(frozen=True)
class Deal:
    """rows: by rank, a run of the linears' rows once they are concatenated. Rank 0 has some."""

    rows: list[slice]

    @staticmethod
    def of(linears: Sequence[Linear], shares: tuple[int, ...]) -> "Deal":
        whole = spans([linear.weight for linear in linears])
        cuts = [
            cut
            for linear, span in zip(linears, whole, strict=True)
            for cut in range(span.start + linear.tile, span.stop + 1, linear.tile)
        ]
        working = shares[: max(1, cuts[-1] // LEAST_ROWS)]
        edges = [0]
        for share in itertools.accumulate(working):
            even = cuts[-1] * share / sum(working)
            after = bisect.bisect_left(cuts, even)
            edges.append(min(cuts[max(after - 1, 0) : after + 1], key=lambda cut: abs(cut - even)))
        edges += [cuts[-1]] * (len(shares) - len(working))
        return Deal(list(itertools.starmap(slice, itertools.pairwise(edges))))

    @property
    def owners(self) -> list[int]:
        return [rank for rank, rows in enumerate(self.rows) if rows.stop > rows.start]


def parts(linears: Sequence[Linear], own: slice, weight: mx.array | None) -> dict[int, Linear]:
    """By position, what `own` holds of each linear. weight: stands in for those rows."""
    found = {}
    for i, span in enumerate(spans([linear.weight for linear in linears])):
        start, stop = max(span.start, own.start), min(span.stop, own.stop)
        if start < stop:
            whole, first, last = linears[i], start - span.start, stop - span.start
            rows = (
                whole.weight[first:last]
                if weight is None
                else weight[start - own.start : stop - own.start]
            )
            gram = whole.output_gram
            gram = None if gram is None else gram[first // whole.tile : last // whole.tile]
            found[i] = Linear(rows, whole.precision, gram)
    return found


def spans(arrays: Sequence[mx.array]) -> list[slice]:
    """Where each array's rows lie once they are concatenated."""
    edges = itertools.accumulate((array.shape[-2] for array in arrays), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
