"""Round linears that share an input, with their rows dealt out over the ranks."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

import mlx.core as mx

from distq.methods import asymmetric
from distq.methods.cholesky import Factors
from distq.methods.grid import Rounded, no_offsets
from distq.methods.hessians import Observation, Statistics
from distq.methods.rounding import Linear, spans
from distq.methods.weights import Unpacked
from distq.stages.context import Context

# With fewer, sending a rank the Hessian takes longer than the rounding that it would take over.
LEAST_ROWS = 256
Share = dict[int, Linear]  # a rank's rows of each linear, by that linear's position in its set


def deal(linears: Sequence[Linear], shares: tuple[int, ...]) -> list[slice]:
    """By rank, a run of the linears' rows once they are concatenated. Rank 0 always has some."""
    cuts = [
        cut
        for linear, span in zip(linears, spans([one.weight for one in linears]), strict=True)
        for cut in range(span.start + linear.tile, span.stop + 1, linear.tile)
    ]
    working, edges = shares[: max(1, cuts[-1] // LEAST_ROWS)], [0]
    for share in itertools.accumulate(working):
        even = cuts[-1] * share / sum(working)
        after = bisect.bisect_left(cuts, even)
        edges.append(min(cuts[max(after - 1, 0) : after + 1], key=lambda cut: abs(cut - even)))
    edges += [cuts[-1]] * (len(shares) - len(working))
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def owners(linears: Sequence[Linear], context: Context) -> list[int]:
    """The ranks that get any rows, and so need the Hessian."""
    dealt = deal(linears, context.cluster.shares)
    return [rank for rank, rows in enumerate(dealt) if rows.stop > rows.start]


def share_of(linears: Sequence[Linear], context: Context, aims: mx.array | None = None) -> Share:
    """aims: (this rank's rows, inputs), to be rounded in place of the weights."""
    own, share = deal(linears, context.cluster.shares)[context.cluster.rank], {}
    for i, span in enumerate(spans([linear.weight for linear in linears])):
        start, stop = max(span.start, own.start), min(span.stop, own.stop)
        if start < stop:
            whole, first, last = linears[i], start - span.start, stop - span.start
            rows = (
                whole.weight[first:last]
                if aims is None
                else aims[start - own.start : stop - own.start]
            )
            fisher = whole.output_fisher
            fisher = None if fisher is None else fisher[first // whole.tile : last // whole.tile]
            share[i] = Linear(rows, whole.precision, fisher)
    return share


def corrected(
    linears: Sequence[Linear],
    train: Statistics | None,
    factors: Factors | None,
    held_out: Iterable[Observation],
    context: Context,
) -> mx.array:
    """This rank's rows after asymmetric calibration. A rank without rows has no statistics."""
    cluster, weight = context.cluster, mx.concatenate([linear.weight for linear in linears])
    own = deal(linears, cluster.shares)[cluster.rank]
    stride = asymmetric.stride_of_sample(len(weight))
    step = asymmetric.whole_step(weight, own, train, factors) if train and factors else weight[:0]
    sample = cluster.gather_rows({"step": step[-own.start % stride :: stride].astype(mx.bfloat16)})
    rows, sampled = slice(None, None, stride), sample["step"].astype(mx.float32)
    aims = (
        weight[own] + asymmetric.best_share(sampled, weight, rows, held_out, cluster.all_sum) * step
    )
    mx.eval(aims)
    return aims


def calibrated(
    share: Share, linears: Sequence[Linear], factors: Factors | None, context: Context
) -> list[Rounded]:
    """Round this rank's share by the Hessian, and return every linear whole."""
    return _gathered(
        context.rounder.calibrated(share, factors) if factors else {}, linears, context
    )


def round_the_rest(unpacked: Unpacked, context: Context) -> Unpacked:
    """Round, without a Hessian, those of the context's layers that are still plain."""
    rounded, plain = dict(unpacked.rounded), dict(unpacked.plain)
    for path, precision in context.layers.items():
        if f"{path}.weight" not in plain:
            continue
        whole = Linear(plain.pop(f"{path}.weight").flatten(0, -2), precision)
        if context.recipe.range_search:
            mine = {i: context.rounder.nearest(x) for i, x in share_of([whole], context).items()}
            (rounded[path],) = _gathered(mine, [whole], context)
        else:  # quicker to round on every rank than to send
            rounded[path] = context.rounder.nearest(whole)
    return Unpacked(rounded, plain).through(context.dtype)


def _gathered(
    mine: dict[int, Rounded], linears: Sequence[Linear], context: Context
) -> list[Rounded]:
    """Every rank's rows. Offsets are large, and only TesseraQ reads them."""
    keys = ["scales", "biases", "codes", *["offsets"] * bool(context.recipe.tesseraq_steps)]
    own = [
        mine.get(i) or Rounded.empty(x.weight.shape[1], x.precision) for i, x in enumerate(linears)
    ]
    whole = context.cluster.gather_rows(
        {f"{i} {key}": one.arrays()[key] for i, one in enumerate(own) for key in keys}
    )
    return [
        Rounded.from_arrays(
            {"offsets": no_offsets(x.weight.shape)} | {key: whole[f"{i} {key}"] for key in keys},
            x.precision,
        )
        for i, x in enumerate(linears)
    ]
