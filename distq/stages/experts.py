"""Round a block's experts: a group at a time, and each on one rank."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import mlx.core as mx

from distq.checkpoint.packing import unpack_layer
from distq.events import BlockDone, Info, Listener, Notice
from distq.methods import statistics
from distq.methods.descent import in_groups
from distq.methods.draft import Draft, Weights
from distq.methods.grid import Rounded
from distq.methods.rounding import Linear
from distq.methods.statistics import Observation
from distq.models.experts import Experts, expert_path
from distq.settings import Recipe
from distq.stages.context import Context

_KEYS = ("weight", "scales", "biases")
_FEW_TOKENS = 32

Stacks = dict[str, Experts]  # by path


def round_blind(context: Context, stacks: Stacks, recipe: Recipe) -> Weights:
    """Packed layers, from their weights alone."""
    alone = context.alone()
    packed: Weights = {}
    for path, stack in stacks.items():
        mine: Weights = {}
        for expert in filter(context.cluster.owns, range(stack.shape[0])):
            name = expert_path(path, expert)
            draft = Draft({}, {f"{name}.weight": stack.matrix(expert)})
            mine |= alone.pack(
                alone.round_the_rest(draft, {name: context.plan.precisions[path]}, recipe)
            )
        packed |= _stacked(context.cluster.share(mine), {path: stack})
    return packed


def round_routed(
    context: Context, stacks: Stacks, watch: Callable[[range], Iterable[tuple[int, Observation]]]
) -> tuple[Weights, list[int]]:
    """Packed layers that share their input, and how many tokens each expert had."""
    cluster = context.cluster
    count, _, inputs = next(iter(stacks.values())).shape
    singles: Weights = {}
    tokens = []
    for group in in_groups(count, context.layout.experts_measured):
        with context.timed("statistics"):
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
                with context.timed("rounding"):
                    train = statistics.from_sums(own, inputs)
                    mine |= _round_one(context.alone(), stacks, expert, train)
        singles |= cluster.share(mine)
    return _stacked(singles, stacks), tokens


def _round_one(
    alone: Context, stacks: Stacks, expert: int, train: statistics.Statistics
) -> Weights:
    precisions = {expert_path(path, expert): alone.plan.precisions[path] for path in stacks}
    weights = [stack.matrix(expert) for stack in stacks.values()]
    draft = Draft({}, {f"{name}.weight": w for name, w in zip(precisions, weights, strict=True)})
    first = next(iter(precisions))
    with alone.falling_back(first):
        linears = [Linear(*pair) for pair in zip(weights, precisions.values(), strict=True)]
        results, _ = alone.rounder(first).round_linears(linears, train, None, None)
        draft = Draft(dict(zip(precisions, results, strict=True)), {})
    return alone.pack(alone.round_the_rest(draft, precisions, alone.recipe))


def _stacked(singles: Weights, stacks: Stacks) -> Weights:
    """Uses up `singles`."""
    packed = {}
    for path, stack in stacks.items():
        for key in _KEYS:
            names = (f"{expert_path(path, expert)}.{key}" for expert in range(stack.shape[0]))
            packed[f"{path}.{key}"] = mx.stack([singles.pop(name) for name in names])
            mx.eval(packed[f"{path}.{key}"])
    return packed


def opened(
    context: Context, packed: Weights, experts: Sequence[int], source: Stacks | None
) -> dict[str, Rounded]:
    """Some experts of each layer, to be tuned. With a source, their rounding can be tuned too."""
    rounded = {}
    for path, precision in context.network.precisions_in(packed).items():
        for expert in (e for e in experts if e < context.network.layers[path].shape[0]):
            codes, scales, biases = (packed[f"{path}.{key}"][expert] for key in _KEYS)
            one = unpack_layer(codes, scales, biases, precision)
            if source is not None:
                offsets = one.grid.positions(source[path].matrix(expert)) - one.codes
                one = replace(one, offsets=mx.clip(offsets, -0.5, 0.5))
            rounded[expert_path(path, expert)] = one
    return rounded


def closed(context: Context, packed: Weights, draft: Draft) -> tuple[Weights, Draft]:
    """The packed layers with a draft's single experts put back, and the rest of that draft."""
    packed = {name: mx.array(array) for name, array in packed.items()}
    rest = {p: r for p, r in draft.rounded.items() if p in context.network.layers}
    for name in draft.rounded.keys() - rest.keys():
        path, _, expert = name.rpartition(".")
        single = context.pack(Draft({name: draft.rounded[name]}, {}))
        for key in _KEYS:
            packed[f"{path}.{key}"][int(expert)] = single[f"{name}.{key}"]
        mx.eval(packed)
    return packed, Draft(rest, draft.plain)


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
