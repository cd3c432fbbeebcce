"""Round a block's experts: a group at a time, and each on one rank."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import mlx.core as mx

from distq.cluster import Cluster
from distq.events import BlockDone, Info, Listener, Notice, ignore
from distq.methods import statistics
from distq.methods.affine import LEAVES, unpack_layer
from distq.methods.descent import in_groups
from distq.methods.grid import Rounded
from distq.methods.rounding import Linear
from distq.methods.statistics import Observation
from distq.methods.weights import Unpacked, Weights
from distq.plan.planning import PartPlan
from distq.run.timing import timed
from distq.stages.rounding import falling_back, pack, round_the_rest, rounder_for
from distq.tracing.experts import Experts, expert_path
from distq.tracing.network import Network

_FEW_TOKENS = 32

Stacks = dict[str, Experts]  # by path


def round_blind(stacks: Stacks, plan: PartPlan, cluster: Cluster) -> Weights:
    """Packed layers, from their weights alone."""
    packed: Weights = {}
    for path, stack in stacks.items():
        mine: Weights = {}
        for expert in filter(cluster.owns, range(stack.shape[0])):
            mine |= _round_one({path: stack}, expert, None, plan, ignore)
        packed |= _stacked(cluster.share(mine), {path: stack})
    return packed


def round_routed(
    stacks: Stacks,
    watch: Callable[[range], Iterable[tuple[int, Observation]]],
    plan: PartPlan,
    cluster: Cluster,
    report: Listener,
) -> tuple[Weights, list[int]]:
    """Packed layers that share their input, and how many tokens each expert had."""
    count, _, inputs = next(iter(stacks.values())).shape
    singles: Weights = {}
    tokens = []
    for group in in_groups(count, plan.experts_measured):
        with timed("statistics"):
            sums = cluster.all_sum(
                {f"{expert} {key}": term for key, term in statistics.products(seen).items()}
                for expert, seen in watch(group)
            )
        mine: Weights = {}
        for expert in group:
            own = {
                k.partition(" ")[2]: sums.pop(k) for k in list(sums) if k.startswith(f"{expert} ")
            }
            tokens.append(int(own.get("tokens", 0)))
            if cluster.owns(expert):
                with timed("rounding"):
                    train = statistics.from_sums(own, inputs)
                    mine |= _round_one(stacks, expert, train, plan, report)
        singles |= cluster.share(mine)
    return _stacked(singles, stacks), tokens


def _round_one(
    stacks: Stacks,
    expert: int,
    train: statistics.Statistics | None,
    plan: PartPlan,
    report: Listener,
) -> Weights:
    """On this rank alone."""
    layers = {expert_path(path, expert): plan.layers[path] for path in stacks}
    weights, first = [stack.matrix(expert) for stack in stacks.values()], next(iter(layers))
    done = Unpacked({}, {f"{name}.weight": w for name, w in zip(layers, weights, strict=True)})
    if train is not None:
        with falling_back(first, report):
            linears = [Linear(*pair) for pair in zip(weights, layers.values(), strict=True)]
            rounder = rounder_for(first, plan, Cluster(), report)
            results, _ = rounder.round_linears(linears, train, None, None)
            done = Unpacked(dict(zip(layers, results, strict=True)), {})
    return pack(round_the_rest(done, replace(plan, layers=layers), Cluster()), plan)


def _stacked(singles: Weights, stacks: Stacks) -> Weights:
    """Uses up `singles`."""
    packed = {}
    for path, stack in stacks.items():
        for key in LEAVES:
            names = (f"{expert_path(path, expert)}.{key}" for expert in range(stack.shape[0]))
            packed[f"{path}.{key}"] = mx.stack([singles.pop(name) for name in names])
            mx.eval(packed[f"{path}.{key}"])
    return packed


def opened(
    network: Network, packed: Weights, experts: Sequence[int], source: Stacks | None
) -> dict[str, Rounded]:
    """Some experts of each layer, to be tuned. With a source, their rounding can be tuned too."""
    rounded = {}
    for path, precision in network.precisions_in(packed).items():
        for expert in (e for e in experts if e < network.layers[path].shape[0]):
            codes, scales, biases = (packed[f"{path}.{key}"][expert] for key in LEAVES)
            one = unpack_layer(codes, scales, biases, precision.bits)
            if source is not None:
                offsets = one.grid.positions(source[path].matrix(expert)) - one.codes
                one = replace(one, offsets=mx.clip(offsets, -0.5, 0.5))
            rounded[expert_path(path, expert)] = one
    return rounded


def closed(packed: Weights, tuned: Unpacked, plan: PartPlan) -> tuple[Weights, Unpacked]:
    """The packed layers with tuned single experts put back, and the rest of what was tuned."""
    packed = {name: mx.array(array) for name, array in packed.items()}
    rest = {p: r for p, r in tuned.rounded.items() if p in plan.layers}
    for name in tuned.rounded.keys() - rest.keys():
        path, _, expert = name.rpartition(".")
        single = pack(Unpacked({name: tuned.rounded[name]}, {}), plan)
        for key in LEAVES:
            packed[f"{path}.{key}"][int(expert)] = single[f"{name}.{key}"]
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
