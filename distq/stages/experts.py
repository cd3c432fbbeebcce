"""Round a block's experts: many as one batch, and each on one rank."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.events import BlockDone, Info, Listener, Notice, ignore
from distq.methods import statistics
from distq.methods.affine import LEAVES, unpack_layer
from distq.methods.descent import in_groups
from distq.methods.grid import Rounded
from distq.methods.owners import Linear
from distq.methods.rounding import WEIGHTS_IN_A_SWEEP
from distq.methods.weights import Unpacked, Weights
from distq.plan.planning import PartPlan
from distq.run.timing import timed
from distq.stages.rounding import falling_back, pack, rounder_for
from distq.tracing.experts import Experts, run_path
from distq.tracing.network import Network

_FEW_TOKENS = 32

Stacks = dict[str, Experts]  # by path


def round_blind(stacks: Stacks, plan: PartPlan, cluster: Cluster) -> Weights:
    """Packed layers, from their weights alone."""
    packed: Weights = {}
    for path, stack in stacks.items():
        mine: Weights = {}
        for turn, run in enumerate(stack.runs):
            if cluster.owns(turn):
                mine |= _round_batch({path: stack}, run, None, plan, ignore)
        packed |= _joined(cluster.share(mine), [path], stack.runs)
    return packed


def round_routed(
    stacks: Stacks,
    watch: Callable[[range], Iterable[tuple[mx.array, list[int]]]],
    plan: PartPlan,
    cluster: Cluster,
    report: Listener,
) -> tuple[Weights, list[int]]:
    """Packed layers that share their input, and how many tokens each expert had."""
    count, _, inputs = next(iter(stacks.values())).shape
    most = max(1, WEIGHTS_IN_A_SWEEP // sum(stack.shape[1] * inputs for stack in stacks.values()))
    mine: Weights = {}
    tokens: list[int] = []
    every_batch: list[range] = []
    for group in in_groups(count, plan.experts_measured):
        owners = dict(_dealt(group, cluster.shares, most))
        with timed("statistics"):
            sums, counts = _measured(watch(group), owners, count, cluster)
        for batch in (batch for batch, owner in owners.items() if owner == cluster.rank):
            own = {
                k.split()[1]: sums.pop(k) for k in list(sums) if k.split()[0] == f"{batch.start}"
            }
            own["tokens"] = mx.array(counts[batch.start : batch.stop, None], mx.float32)
            with timed("rounding"):
                mine |= _round_batch(stacks, batch, statistics.from_sums(own, inputs), plan, report)
        tokens += counts[group.start : group.stop].tolist()
        every_batch += owners
    return _joined(cluster.share(mine), stacks, every_batch), tokens


def _dealt(experts: range, shares: tuple[int, ...], most: int) -> Iterator[tuple[range, int]]:
    """Batches of at most so many experts, each with its owner."""
    edges = (len(experts) * done // sum(shares) for done in itertools.accumulate((0, *shares)))
    for rank, (start, stop) in enumerate(itertools.pairwise(edges)):
        own, batches = experts[start:stop], -(-(stop - start) // most)
        for i in range(batches):
            yield own[len(own) * i // batches : len(own) * (i + 1) // batches], rank


def _measured(
    seen: Iterable[tuple[mx.array, list[int]]],
    owners: dict[range, int],
    count: int,
    cluster: Cluster,
) -> tuple[Weights, np.ndarray]:
    """The sums of this rank's batches, as "first-expert name", and every expert's tokens."""
    counts, by_start = np.zeros(count, int), {batch.start: rank for batch, rank in owners.items()}

    def terms() -> Iterator[Weights]:
        for inputs, edges in seen:
            counts[:] += np.diff(edges)
            for batch in owners:
                own = statistics.products_by_expert(inputs, edges[batch.start : batch.stop + 1])
                yield {f"{batch.start} {name}": own.pop(name) for name in list(own)}

    sums = cluster.sum_for(lambda name: [by_start[int(name.split()[0])]], terms())
    return sums, np.sum(cluster.all_gather(counts), axis=0)


def _round_batch(
    stacks: Stacks,
    batch: range,
    train: statistics.Statistics | None,
    plan: PartPlan,
    report: Listener,
) -> Weights:
    """On this rank alone."""
    linears = [Linear(stack.matrices(batch), plan.layers[path]) for path, stack in stacks.items()]
    which = f"{next(iter(stacks))}, experts {batch.start} to {batch[-1]}"
    rounder, done = rounder_for(which, plan, Cluster(), report), None
    if train is not None:
        with falling_back(which, report):
            done = rounder.round_stacks(linears, train)
    done = done or [rounder.round_blind(one.weight, one.precision) for one in linears]
    rounded = {run_path(path, batch): one for path, one in zip(stacks, done, strict=True)}
    packed = pack(Unpacked(rounded, {}).through(plan.dtype), plan)
    mx.eval(packed)
    return packed


def _joined(batches: Weights, paths: Iterable[str], ranges: list[range]) -> Weights:
    """Uses up `batches`."""
    packed = {}
    for path, key in itertools.product(paths, LEAVES):
        parts = [batches.pop(f"{run_path(path, batch)}.{key}") for batch in ranges]
        packed[f"{path}.{key}"] = mx.concatenate(parts)
        mx.eval(packed[f"{path}.{key}"])
    return packed


def opened(
    network: Network, packed: Weights, experts: range, source: Stacks | None
) -> dict[str, Rounded]:
    """Some runs of each layer, to be tuned. With a source, their rounding can be tuned too."""
    rounded = {}
    for path, precision in network.precisions_in(packed).items():
        runs = in_groups(network.layers[path].shape[0], network.experts_in_a_run)
        for run in (run for run in runs if run.start in experts):
            codes, scales, biases = (packed[f"{path}.{k}"][run.start : run.stop] for k in LEAVES)
            one = unpack_layer(codes, scales, biases, precision.bits)
            if source is not None:
                offsets = one.grid.positions(source[path].expand(run)) - one.codes
                one = replace(one, offsets=mx.clip(offsets, -0.5, 0.5))
            rounded[run_path(path, run)] = one
    return rounded


def closed(packed: Weights, tuned: Unpacked, plan: PartPlan) -> tuple[Weights, Unpacked]:
    """The packed layers with tuned runs of experts put back, and the rest of what was tuned."""
    packed = {name: mx.array(array) for name, array in packed.items()}
    rest = {p: r for p, r in tuned.rounded.items() if p in plan.layers}
    for name in tuned.rounded.keys() - rest.keys():
        path, _, start = name.rpartition(".")
        run = pack(Unpacked({name: tuned.rounded[name]}, {}), plan)
        for key in LEAVES:
            array = run[f"{name}.{key}"]
            packed[f"{path}.{key}"][int(start) : int(start) + len(array)] = array
        mx.eval(packed)
    return packed, Unpacked(rest, tuned.plain)


def report_coverage(blocks: list[BlockDone], report: Listener) -> None:
    # A block's layers of experts all get the same tokens.
    counts = sorted(n for block in blocks for n in next(iter(block.coverage.values()), []))
    if counts:
        spread = (
            f"{counts[0]} to {counts[-1]} tokens each, {counts[len(counts) // 2]} at the median"
        )
        report(Info(f"Experts: {len(counts)}, with {spread}."))
    if few := sum(count < _FEW_TOKENS for count in counts):
        report(
            Notice(
                f"{few} experts had under {_FEW_TOKENS} calibration tokens, and were rounded "
                "mostly from their weights alone. More, or more varied, text would reach them."
            )
        )
