"""Round a block's experts: many as one batch, and each on one rank."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.events import BlockDone, Info, Listener, Notice, ignore
from distq.methods import routed, statistics
from distq.methods.affine import leaves_of
from distq.methods.correction import input_map
from distq.methods.descent import in_groups
from distq.methods.factors import Factors, flipped
from distq.methods.owners import Linear
from distq.methods.rounding import WEIGHTS_IN_A_SWEEP
from distq.methods.weights import Unpacked, Weights
from distq.plan.planning import PartPlan
from distq.run.timing import timed
from distq.settings import Recipe
from distq.stages.observer import BlockObserver
from distq.stages.rounding import falling_back, pack, rounder_for
from distq.tracing.anatomy import InputSet
from distq.tracing.experts import Experts, Loaded, run_path

_FEW_TOKENS = 32

Stacks = dict[str, Experts]  # by path
Solved = tuple[Factors | None, mx.array | None]  # a batch's factors, and its whole correction


def round_blind(stacks: Stacks, plan: PartPlan, cluster: Cluster) -> Weights:
    """Packed layers, from their weights alone."""
    packed: Weights = {}
    for path, stack in stacks.items():
        mine: Weights = {}
        for turn, run in enumerate(stack.runs):
            if cluster.owns(turn):
                linear = Linear(stack.matrices(run), plan.layers[path])
                exact = replace(plan, recipe=Recipe()) if path in plan.kept else plan
                mine |= _round_batch({path: linear}, run, None, exact, ignore)
        packed |= _joined(cluster.share(mine), [path], stack.runs)
    return packed


def round_routed(
    stacks: Stacks,
    one: InputSet,
    observer: BlockObserver,
    weights: Loaded,
    felt: mx.array | None,
    plan: PartPlan,
    cluster: Cluster,
    report: Listener,
) -> tuple[Weights, list[int]]:
    """Packed layers that share their input, and how many tokens each expert had.

    weights: the block's, as they stand. felt: the output Gram of the block.
    """
    lead, (count, rows, inputs) = next((path, stack.shape) for path, stack in stacks.items())
    most = max(1, WEIGHTS_IN_A_SWEEP // sum(stack.shape[1] * inputs for stack in stacks.values()))
    watch = functools.partial(observer.watch_experts, one, weights)
    last = one.place and one.place.last
    pooled, mending = _pooled(stacks[lead], one, observer, weights, plan, cluster, report)
    mine: Weights = {}
    tokens: list[int] = []
    every_batch: list[range] = []
    for group in in_groups(count, plan.experts_measured):
        owners = dict(_dealt(group, cluster.shares, most))
        with timed("statistics"):
            sums, counts = _measured(watch(plan.train, group), owners, count, cluster)
        with timed("rounding"):
            solved = {
                b: _solved(lead, b, sums.pop(b), inputs, pooled, plan, report) for b in list(sums)
            }
            share = mx.array(0.0)
            if last and plan.recipe.correction:
                steps = _sampled_steps(solved, owners, rows, inputs, cluster)
                share = routed.best_share(steps, group, count, watch(plan.held_out, group), cluster)
            for batch in list(solved):
                (factors, step), linears = solved.pop(batch), {}
                for path, stack in stacks.items():
                    aims = stack.matrices(batch)
                    aims = aims if mending is None else aims + aims @ mending
                    aims = aims if step is None else aims + share * step
                    linears[path] = Linear(aims, plan.layers[path], felt if last else None)
                del step, aims
                mine |= _round_batch(linears, batch, factors, plan, report)
        tokens += counts[group.start : group.stop].tolist()
        every_batch += owners
    return _joined(cluster.share(mine), stacks, every_batch), tokens


def _pooled(
    stack: Experts,
    one: InputSet,
    observer: BlockObserver,
    weights: Loaded,
    plan: PartPlan,
    cluster: Cluster,
    report: Listener,
) -> tuple[routed.Pooled | None, mx.array | None]:
    """For layers that read their mixture's input: its H, and the correction that all share."""
    if not (one.place and one.place.first):
        return None, None
    watch, path = functools.partial(observer.watch_mixture, one, weights), one.linears[0]
    with timed("statistics"):
        train = statistics.collect(watch(plan.train), stack.shape[-1], cluster)
    assert train is not None
    pooled, mending = None, None
    with falling_back(path, report), timed("rounding"):
        factors = rounder_for(path, plan, cluster, report).factors(train.gram)
        pooled = routed.Pooled(train.gram, train.tokens)
        if factors and plan.recipe.correction:
            sample = stack.expand(stack.runs[0]).flatten(0, 1)
            mending = input_map(sample, train, watch(plan.held_out), factors, cluster)
    return pooled, mending


def _dealt(experts: range, shares: tuple[int, ...], most: int) -> Iterator[tuple[range, int]]:
    """Batches of at most so many experts, each with its owner."""
    edges = (len(experts) * done // sum(shares) for done in itertools.accumulate((0, *shares)))
    for rank, (start, stop) in enumerate(itertools.pairwise(edges)):
        own, batches = experts[start:stop], -(-(stop - start) // most)
        for i in range(batches):
            yield own[len(own) * i // batches : len(own) * (i + 1) // batches], rank


def _measured(
    seen: Iterable[routed.Routed], owners: dict[range, int], count: int, cluster: Cluster
) -> tuple[dict[range, Weights], np.ndarray]:
    """The sums of this rank's batches, and every expert's tokens."""
    counts, batches = np.zeros(count, int), {str(batch.start): batch for batch in owners}

    def terms() -> Iterator[Weights]:
        for bundle in seen:
            counts[:] += np.diff(bundle.edges)
            for batch in owners:
                own = routed.products(bundle, batch)
                yield {f"{batch.start} {name}": own.pop(name) for name in list(own)}

    sums = cluster.sum_for(lambda name: [owners[batches[name.split()[0]]]], terms())
    mine: dict[range, Weights] = {b: {} for b, owner in owners.items() if owner == cluster.rank}
    for name in list(sums):
        mine[batches[name.split()[0]]][name.split()[1]] = sums.pop(name)
    return mine, np.sum(cluster.all_gather(counts), axis=0)


def _solved(
    path: str,
    batch: range,
    sums: Weights,
    inputs: int,
    pooled: routed.Pooled | None,
    plan: PartPlan,
    report: Listener,
) -> Solved:
    gram, pull = routed.from_sums(sums, len(batch), inputs, pooled)
    which, factors, step = _named(path, batch), None, None
    with falling_back(which, report):
        factors = rounder_for(which, plan, Cluster(), report).factors(gram)
    if factors and pull is not None:
        step = mx.contiguous(flipped(factors.solve(pull)))
        mx.eval(step)
    return factors, step


def _sampled_steps(
    mine: dict[range, Solved], batches: Iterable[range], rows: int, inputs: int, cluster: Cluster
) -> mx.array:
    """Some rows of every rank's steps. A batch that has none stays where it is."""
    some = routed.sampled(rows)
    shared = cluster.share(
        {
            str(batch.start): mx.contiguous(step[:, some])
            for batch, (_, step) in mine.items()
            if step is not None
        }
    )
    shape = len(range(rows)[some]), inputs
    return mx.concatenate([shared.get(str(b.start), mx.zeros((len(b), *shape))) for b in batches])


def _round_batch(
    linears: dict[str, Linear],
    batch: range,
    factors: Factors | None,
    plan: PartPlan,
    report: Listener,
) -> Weights:
    """On this rank alone."""
    rounder = rounder_for(_named(next(iter(linears)), batch), plan, Cluster(), report)
    if factors is None:
        done = [rounder.round_blind(one.weight, one.precision) for one in linears.values()]
    else:
        done = rounder.round_stacks(list(linears.values()), factors)
    rounded = {run_path(path, batch): one for path, one in zip(linears, done, strict=True)}
    packed = pack(Unpacked(rounded, {}).through(plan.dtype), plan)
    mx.eval(packed)
    return packed


def _named(path: str, batch: range) -> str:
    return f"{path}, experts {batch.start} to {batch[-1]}"


def _joined(batches: Weights, paths: Iterable[str], ranges: list[range]) -> Weights:
    """Uses up `batches`."""
    packed = {}
    leaves = [
        (path, key) for path in paths for key in leaves_of(batches, run_path(path, ranges[0]))
    ]
    for path, key in leaves:
        parts = [batches.pop(f"{run_path(path, batch)}.{key}") for batch in ranges]
        packed[f"{path}.{key}"] = mx.concatenate(parts)
        mx.eval(packed[f"{path}.{key}"])
    return packed


def report_coverage(blocks: list[BlockDone], windows: int, report: Listener) -> None:
    """windows: how many were calibrated on."""
    # A block's layers of experts all get the same tokens.
    counts = sorted(n for block in blocks for n in next(iter(block.coverage.values()), []))
    if counts:
        spread = (
            f"{counts[0]} to {counts[-1]} tokens each, {counts[len(counts) // 2]} at the median"
        )
        report(Info(f"Experts: {len(counts)}, with {spread}."))
    if alike := [block.routing for block in blocks if block.routing is not None]:
        report(
            Info(f"Routing: {sum(alike) / len(alike):.1%} of held-out choices are the source's.")
        )
    if few := [count for count in counts if count < _FEW_TOKENS]:
        remedy = "More varied text may reach them"
        if few[0]:
            remedy = f"--num-samples {math.ceil(windows * _FEW_TOKENS / few[0])} would cover them"
        report(
            Notice(
                f"{len(few)} experts had under {_FEW_TOKENS} calibration tokens, and were rounded "
                f"mostly by what their layer saw. {remedy}."
            )
        )
