"""Round a block's experts: many as one stack, and each such chunk on one rank."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.events import BlockDone, Info, Listener, Notice
from distq.methods import asymmetric, expert_hessians
from distq.methods.affine import leaves_of
from distq.methods.cholesky import Factors, flipped
from distq.methods.expert_hessians import Pooled, Routed
from distq.methods.grid import Rounded
from distq.methods.rounding import WEIGHTS_IN_A_SWEEP, Linear, Rounder
from distq.methods.weights import Unpacked, Weights, in_groups
from distq.run.timing import timed
from distq.stages import sums_over_ranks
from distq.stages.context import Context
from distq.stages.observer import BlockObserver
from distq.tracing.experts import Experts, Loaded, run_path
from distq.tracing.wiring import InputSet

_FEW_TOKENS = 32
Stacks = dict[str, Experts]  # by path
Solved = tuple[Factors | None, mx.array | None]  # a chunk's factors, and its whole asymmetric step


def round_to_nearest(path: str, stack: Experts, rounder: Rounder, context: Context) -> Weights:
    """A packed layer, from its weights alone."""
    mine: Weights = {}
    for turn, run in enumerate(stack.runs):
        if context.cluster.owns(turn):
            rounded = rounder.nearest(Linear(stack.matrices(run), context.layers[path]))
            mine |= _packed({path: rounded}, run, context)
    return _joined(context.cluster.share(mine), [path], stack.runs)


@dataclass(frozen=True)
class RoutedSet:
    """Layers of experts that share their input."""

    stacks: Stacks
    inputs: InputSet
    observer: BlockObserver
    context: Context

    def rounded(self, weights: Loaded, fisher: mx.array | None) -> tuple[Weights, list[int]]:
        """The packed layers, and how many tokens each expert had.

        weights: the block's, as they stand. fisher: at the block's output.
        """
        context, cluster, place = self.context, self.context.cluster, self.inputs.place
        count, rows, inputs = next(iter(self.stacks.values())).shape
        in_a_chunk = WEIGHTS_IN_A_SWEEP // sum(
            one.shape[1] * inputs for one in self.stacks.values()
        )
        watch = functools.partial(self.observer.watch_experts, self.inputs, weights)
        is_last = bool(place and place.last)
        pooled, input_map = self._pooled(weights) if place and place.first else (None, None)
        mine, tokens, chunks = Weights(), list[int](), list[range]()
        for group in in_groups(count, context.plan.sharing.experts_measured):
            owners = dict(_dealt(group, cluster.shares, max(1, in_a_chunk)))
            sums, counts = _summed(watch(context.plan.train, group), owners, count, cluster)
            with timed("rounding"):
                solved = {
                    chunk: self._solved(chunk, sums.pop(chunk), pooled) for chunk in list(sums)
                }
                share = mx.array(0.0)
                if is_last and context.recipe.correction:
                    steps = _sampled_steps(solved, owners, rows, inputs, cluster)
                    held_out = watch(context.plan.held_out, group)
                    share = expert_hessians.best_share(
                        steps, group, count, held_out, cluster.all_sum
                    )
                for chunk in list(solved):
                    (factors, step), linears = solved.pop(chunk), {}
                    for path, stack in self.stacks.items():
                        aims = stack.matrices(chunk)
                        aims = aims if input_map is None else aims + aims @ input_map
                        aims = aims if step is None else aims + share * step
                        linears[path] = Linear(
                            aims, context.layers[path], fisher if is_last else None
                        )
                    del step, aims
                    mine |= _packed(_rounded(linears, factors, context.rounder), chunk, context)
            tokens += counts[group.start : group.stop].tolist()
            chunks += owners
        return _joined(cluster.share(mine), self.stacks, chunks), tokens

    def _pooled(self, weights: Loaded) -> tuple[Pooled | None, mx.array | None]:
        """The Hessian of the mixture's input, and the experts' asymmetric calibration."""
        context, (path, stack) = self.context, next(iter(self.stacks.items()))
        watch = functools.partial(self.observer.watch_mixture, self.inputs, weights)
        with timed("statistics"):
            train = sums_over_ranks.statistics(
                watch(context.plan.train), stack.shape[-1], context.cluster
            )
        assert train is not None
        with context.falling_back(path), timed("rounding"):
            factors = context.factorised(path, train.hessian)
            pooled = Pooled(train.hessian, train.tokens)
            if not (factors and context.recipe.correction):
                return pooled, None
            whole = asymmetric.input_map(train, factors)
            sample = stack.expand(stack.runs[0]).flatten(0, 1)
            sample = sample[:: asymmetric.stride_of_sample(len(sample))]
            held_out = watch(context.plan.held_out)
            share = asymmetric.best_share(
                sample @ whole, sample, slice(None), held_out, context.cluster.all_sum
            )
            return pooled, share * whole
        return None, None

    def _solved(self, chunk: range, sums: Weights, pooled: Pooled | None) -> Solved:
        path, stack = next(iter(self.stacks.items()))
        hessian, drift = expert_hessians.from_sums(sums, len(chunk), stack.shape[-1], pooled)
        which, factors, step = f"{path}, experts {chunk.start} to {chunk[-1]}", None, None
        with self.context.falling_back(which):
            factors = self.context.alone.factorised(which, hessian)
        if factors and drift is not None:
            step = mx.contiguous(flipped(factors.solve(drift)))
            mx.eval(step)
        return factors, step


def _dealt(experts: range, shares: tuple[int, ...], most: int) -> Iterator[tuple[range, int]]:
    """Chunks of at most so many experts, each with its owner."""
    edges = (len(experts) * done // sum(shares) for done in itertools.accumulate((0, *shares)))
    for rank, (start, stop) in enumerate(itertools.pairwise(edges)):
        own, chunks = experts[start:stop], -(-(stop - start) // most)
        for i in range(chunks):
            yield own[len(own) * i // chunks : len(own) * (i + 1) // chunks], rank


@timed("statistics")
def _summed(
    seen: Iterable[Routed], owners: dict[range, int], count: int, cluster: Cluster
) -> tuple[dict[range, Weights], np.ndarray]:
    """The sums of this rank's chunks over all ranks' windows, and every expert's tokens."""
    counts, chunks = np.zeros(count, int), {str(chunk.start): chunk for chunk in owners}

    def terms() -> Iterator[Weights]:
        for batch in seen:
            counts[:] += np.diff(batch.edges)
            for chunk in owners:
                own = expert_hessians.products(batch, chunk)
                yield {f"{chunk.start} {name}": own.pop(name) for name in list(own)}

    sums = cluster.sum_for(lambda name: [owners[chunks[name.split()[0]]]], terms())
    mine: dict[range, Weights] = {c: {} for c, owner in owners.items() if owner == cluster.rank}
    for name in list(sums):
        mine[chunks[name.split()[0]]][name.split()[1]] = sums.pop(name)
    return mine, np.sum(cluster.all_gather(counts), axis=0)


def _sampled_steps(
    mine: dict[range, Solved], chunks: Iterable[range], rows: int, inputs: int, cluster: Cluster
) -> mx.array:
    """Some rows of every rank's steps: (experts, those rows, inputs). Zero where there is none."""
    some = expert_hessians.sampled(rows)
    steps = {str(chunk.start): step for chunk, (_, step) in mine.items() if step is not None}
    shared = cluster.share({name: mx.contiguous(step[:, some]) for name, step in steps.items()})
    shape = len(range(rows)[some]), inputs
    return mx.concatenate([shared.get(str(c.start), mx.zeros((len(c), *shape))) for c in chunks])


def _rounded(
    linears: dict[str, Linear], factors: Factors | None, rounder: Rounder
) -> dict[str, Rounded]:
    if factors is None:
        return {path: rounder.nearest(stack) for path, stack in linears.items()}
    done = rounder.calibrated(dict(enumerate(linears.values())), factors)
    return {path: done[i] for i, path in enumerate(linears)}


def _packed(layers: dict[str, Rounded], chunk: range, context: Context) -> Weights:
    rounded = {run_path(path, chunk): one for path, one in layers.items()}
    packed = context.pack(Unpacked(rounded, {}).through(context.dtype))
    mx.eval(packed)
    return packed


def _joined(pieces: Weights, paths: Iterable[str], chunks: list[range]) -> Weights:
    """Whole layers from their chunks, which are removed from `pieces` to free their memory."""
    packed = {}
    for path in paths:
        for key in leaves_of(pieces, run_path(path, chunks[0])):
            parts = [pieces.pop(f"{run_path(path, chunk)}.{key}") for chunk in chunks]
            packed[f"{path}.{key}"] = mx.concatenate(parts)
            mx.eval(packed[f"{path}.{key}"])
    return packed


def report_coverage(blocks: list[BlockDone], windows: int, report: Listener) -> None:
    """Say how many tokens the experts had. windows: how many were calibrated on."""
    # A block's layers of experts all get the same tokens.
    counts = sorted(n for block in blocks for n in next(iter(block.coverage.values()), []))
    if counts:
        each = f"{counts[0]} to {counts[-1]} tokens each, {counts[len(counts) // 2]} at the median"
        report(Info(f"Experts: {len(counts)}, with {each}."))
    if alike := [block.routing for block in blocks if block.routing is not None]:
        report(Info(f"Routing: {np.mean(alike):.1%} of held-out choices are the source's."))
    if few := [count for count in counts if count < _FEW_TOKENS]:
        remedy = "More varied text may reach them"
        if few[0]:
            remedy = f"--num-samples {math.ceil(windows * _FEW_TOKENS / few[0])} would cover them"
        cause = f"{len(few)} experts had under {_FEW_TOKENS} calibration tokens"
        report(Notice(f"{cause}, and were rounded mostly by what their layer saw. {remedy}."))
