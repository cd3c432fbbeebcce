"""A pass through the source and back on a few windows, to learn where errors matter."""

from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Listener, Progress
from distq.methods import allocation, sensitivity
from distq.methods.weights import Weights
from distq.plan.planning import Plan
from distq.plan.work import surveyed_windows
from distq.run.entries import Entry
from distq.run.handover import Deputy
from distq.run.journal import Journal
from distq.run.size import Size
from distq.run.timing import timed
from distq.settings import Precision
from distq.stages.targets import by_token
from distq.tracing.backward import pull_through
from distq.tracing.call import Steer, Trace
from distq.tracing.experts import Experts, Loaded
from distq.tracing.model import TracedModel
from distq.tracing.network import Network
from distq.tracing.spill import SpillMap
from distq.tracing.streams import Stream

BLOCK_OUTPUT = "block output"

_SAMPLED_EXPERTS = 4
_LABEL_DRAW = 2
_TASK = "Surveying the source"

Costs = dict[str, dict[Precision, float]]  # by path, the expected KL at each precision


@dataclass(frozen=True)
class Survey:
    """at_head: the source's stream of the surveyed windows, after every block."""

    at_head: Stream
    costs: Costs


def lacks_grams(journal: Journal, plan: Plan, network: Network) -> bool:
    names = (f"survey-{index}" for index in range(network.depth))
    return plan.recipe.sensitivity and not all(journal.has_note(n, journal.root) for n in names)


def grams_of(index: int, journal: Journal | Deputy, plan: Plan) -> Weights:
    """A block's output Grams by path, and its own as BLOCK_OUTPUT. Empty if not wanted."""
    return journal.load(f"survey-{index}").arrays if plan.recipe.sensitivity else {}


@timed("survey")
def run_to_head(
    source: TracedModel,
    start: Stream,
    plan: Plan,
    report: Listener,
    passed: list[Stream] | None = None,
) -> Stream:
    """The way there. `passed` gains the stream before each block, on disk."""
    depth, windows = source.network.depth, plan.train[: surveyed_windows(start.length)]
    stream = start.only(windows).with_outer(start.outer)
    for index in range(depth):
        if passed is not None:
            passed.append(stream.on_disk())
        stream = stream.advanced(source.read_block(index, stream.budget).load())
        report(Progress(_TASK, index + 1, depth if passed is None else 3 * depth))
    return stream


@timed("survey")
def survey(
    source: TracedModel,
    start: Stream,
    sizes: list[Size],
    cluster: Cluster,
    report: Listener,
) -> Survey:
    """There and back. Each block's output Grams go into each size's journal."""
    plan = max((size.plan for size in sizes), key=lambda plan: len(plan.precisions.choices))
    passed: list[Stream] = []
    at_head, total = run_to_head(source, start, plan, report, passed), 3 * source.network.depth
    costs: Costs = {}
    with timed("head"):
        pulls, _ = _measure(at_head.with_outer(start.outer), {}, None, costs, plan, cluster)
    while passed:
        stream = passed.pop()
        weights = source.read_block(stream.index, stream.budget, stream.index - 1).load()
        pulls, grams = _measure(stream, weights, pulls, costs, plan, cluster)
        for journal in (size.journal for size in sizes if plan.recipe.sensitivity):
            journal.write_note(f"survey-{stream.index}", Entry(grams), journal.root)
        report(Progress(_TASK, total - 2 * len(passed), total))
    return Survey(at_head, costs)


def allocate(surveyed: Survey | None, plan: Plan, network: Network, cluster: Cluster) -> Entry:
    """By path, the bits and group size that spend the size target best."""
    costs, target = surveyed.costs if surveyed else {}, plan.target or 0
    chosen = cluster.lead(lambda: plan.precisions.choose(target, costs, network))
    return Entry(facts={path: [p.bits, p.group_size] for path, p in chosen.items()})


def _measure(
    stream: Stream,
    weights: Loaded,
    pulls: SpillMap | None,
    costs: Costs,
    plan: Plan,
    cluster: Cluster,
) -> tuple[SpillMap, Weights]:
    """Carry the gradients back through one part. Returns them, and the part's output Grams.

    pulls: by window, the gradients of the state that leaves the part. None for the head.
    costs: gains those of the part's layers.
    """
    index, layers, choices = stream.index, stream.network.layers, plan.precisions.choices
    if pulls is None:
        linears = [head] if (head := plan.precisions.head) in choices else []
    else:
        own = plan.of(index, stream.network).layers
        linears = [path for path in own if layers[path].kind == "linear" or path in choices]
    tables = [path for path in choices if layers[path].kind == "table" and index == 0]
    wants_grams = plan.recipe.sensitivity and pulls is not None
    earlier = SpillMap(stream.budget)

    def terms_of(window: int) -> Iterator[Weights]:
        state: list[mx.array] = []
        for positions in stream.position_runs(window) if pulls is None else [None]:
            trace = stream.trace(weights, window, Steer(positions=positions))
            if pulls is not None:
                pull = pulls[window]
            elif positions is not None:
                pull = [_label_pull(stream, window, positions, plan.seed)]
            watched = [p for p in linears if p in trace.outputs and p not in trace.repeated]
            back = pull_through(
                stream,
                weights,
                window,
                pull,
                of_outputs=watched,
                of_lookups=[path for path in tables if path in trace.lookups],
                seen=trace,
                positions=positions,
            )
            state = [a + b for a, b in zip(state, back.state, strict=True)] if state else back.state
            yield {f"lookup {p}": mx.square(by_token(g)).sum(0) for p, g in back.lookups.items()}
            for path, g in (back.outputs | {BLOCK_OUTPUT: pull[0]}).items():
                if path in choices:
                    yield _cost_terms(trace, path, g)
                if wants_grams and path not in trace.routes:
                    yield {f"half{window % 2} {path}": sensitivity.tile_products(by_token(g))}
        earlier.put(window, state)

    sums = cluster.all_sum(t for window in stream.tokens for t in terms_of(window))
    for name in [name for name, total in sums.items() if not mx.isfinite(total.sum())]:
        raise DistqError(
            f"The source's gradients are not finite at {name.partition(' ')[2]}. Check its "
            "weights, or run without --sensitivity and a size target."
        )

    grams = {}
    for name in (name.removeprefix("half0 ") for name in sums if name.startswith("half0 ")):
        first = sums[f"half0 {name}"]
        grams[name] = sensitivity.output_gram(first, sums.get(f"half1 {name}", 0 * first))
        mx.eval(grams[name])
    tokens = len(plan.train[: surveyed_windows(stream.length)]) * stream.length
    for path in filter(choices.__contains__, linears + tables):
        weight = {**stream.expanded_outer, **weights}[f"{path}.weight"]
        found = _costs(path, weight, sums, grams.get(path), tokens, plan, cluster)
        layer = costs.setdefault(path, {})
        # A tied table costs twice: as the head, and as a lookup.
        layer |= {precision: layer.get(precision, 0) + c for precision, c in found.items()}
    return earlier, grams


def _label_pull(stream: Stream, window: int, positions: slice, seed: int) -> mx.array:
    """The gradient at the logits of the loss on labels that the source itself draws."""
    shares = stream.probabilities(window, positions)
    random = np.random.default_rng((seed, _LABEL_DRAW, window))
    draws = random.random(positions.stop)[positions]
    labels = [
        np.searchsorted(row.cumsum(dtype=np.float64), draw)
        for row, draw in zip(shares, draws, strict=True)
    ]
    shares[np.arange(len(shares)), np.minimum(labels, shares.shape[1] - 1)] -= 1
    return mx.array(shares)[None]


def _cost_terms(trace: Trace, path: str, gradient: mx.array) -> Weights:
    """The experts of a layer are pooled."""
    inputs = trace.inputs[path]
    inputs = by_token(mx.broadcast_to(inputs, (*gradient.shape[:-1], inputs.shape[-1])))
    squares = mx.square(by_token(gradient))
    gram = (inputs * squares.sum(1, keepdims=True)).T @ inputs
    return {f"rows {path}": squares.sum(0), f"gram {path}": gram}


def _costs(
    path: str,
    weight: mx.array | Experts,
    sums: Weights,
    gram: mx.array | None,
    tokens: int,
    plan: Plan,
    cluster: Cluster,
) -> dict[Precision, float]:
    copies = 1
    if isinstance(weight, Experts):
        sampled = range(0, weight.shape[0], max(1, weight.shape[0] // _SAMPLED_EXPERTS))
        matrices = [weight.matrices(range(e, e + 1))[0] for e in sampled]
        weight, copies = mx.concatenate(matrices), len(sampled)
    if f"lookup {path}" in sums:
        rows, columns = mx.ones(len(weight)), sums[f"lookup {path}"] / tokens
    elif f"gram {path}" in sums:
        rows = mx.tile(sums[f"rows {path}"], copies)
        inputs = sums[f"gram {path}"] / tokens
        columns = mx.diag(inputs)
        if plan.recipe.compensation:
            columns = allocation.compensated_importance(inputs, tokens)
            if gram is not None:
                columns = columns * sensitivity.share_left(gram, weight)
    else:
        return {}
    rows = rows / (rows.sum() + 1e-30)
    return allocation.expected_costs(weight, rows, columns, plan.precisions.choices[path], cluster)
