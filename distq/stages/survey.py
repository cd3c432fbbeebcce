"""A pass through the source and back on a few windows, to learn where errors matter.

It gives each block's output Fishers, and the price of each precision for allocation.
"""

import functools
from collections.abc import Iterator
from typing import Any, cast

import mlx.core as mx
import numpy as np

from distq.backend import compute
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Listener, Progress
from distq.methods import allocation, output_fisher
from distq.methods.cholesky import diagonal
from distq.methods.weights import Weights, first_not_finite
from distq.plan.planning import Plan
from distq.plan.precisions import Costs
from distq.run import resume
from distq.run.journal import Entry
from distq.run.output import Output
from distq.run.timing import timed
from distq.settings import Precision
from distq.stages.context import Context
from distq.stages.targets import by_token
from distq.tracing.backward import pull_through
from distq.tracing.call import Steer
from distq.tracing.experts import Experts, Loaded
from distq.tracing.model import TracedModel
from distq.tracing.spill import SpillMap
from distq.tracing.streams import Batch, Stream

BLOCK_OUTPUT = "block output"  # stands for a path among a block's output Fishers
_SAMPLED_EXPERTS = 4
_LABEL_DRAW = 2


def is_due(output: Output) -> bool:
    """On rank 0: whether the journal lacks anything that the output needs of a survey."""
    plan, journal = output.plan, output.journal
    names = [f"survey-{index}" for index in range(plan.work.depth) if plan.recipe.sensitivity]
    return not all(map(journal.read, [*names, *["plan"] * plan.work.allocates]))


def fishers(output: Output, index: int, cluster: Cluster) -> Weights:
    """A block's output Fishers by path. Empty if the recipe has no use for them."""
    is_wanted = output.plan.recipe.sensitivity
    return resume.load(output.journal, f"survey-{index}", cluster).arrays if is_wanted else {}


def forwards(source: TracedModel, start: Stream, plan: Plan, report: Listener) -> Iterator[Stream]:
    """The surveyed windows' stream before each block, and last of all before the head."""
    stream = start.only(plan.train[: plan.work.sampled]).with_outer(start.outer)
    for index in range(source.network.depth):
        yield stream
        with timed("survey"):
            stream = stream.advanced(source.read_block(index, stream.budget).load())
        report(Progress("Surveying the source", index + 1, source.network.depth))
    yield stream


@timed("survey")
def survey(
    source: TracedModel, start: Stream, outputs: list[Output], report: Listener
) -> tuple[Stream, Costs]:
    """Journal each output's Fishers. Returns the stream at the head, and the layers' prices."""
    network, cluster, depth = source.network, source.cluster, source.network.depth
    widest = max(outputs, key=lambda output: len(output.plan.precisions.choices))
    *passed, at_head = (
        stream.on_disk() if stream.index < depth else stream
        for stream in forwards(source, start, widest.plan, report)
    )
    with timed("head"):
        context = Context.of(widest, None, network, cluster)
        gradients, _, costs = _backwards(at_head.with_outer(start.outer), {}, None, context)
    while passed:
        stream = passed.pop()
        weights = source.read_block(stream.index, stream.budget, stream.index - 1).load()
        context = Context.of(widest, stream.index, network, cluster)
        gradients, fishers, more = _backwards(stream, weights, gradients, context)
        for path, prices in more.items():  # a tied table costs twice: as the head, and as a lookup
            costs[path] = {p: costs.get(path, {}).get(p, 0) + kl for p, kl in prices.items()}
        for output in outputs if context.recipe.sensitivity else ():
            resume.save(output.journal, f"survey-{stream.index}", Entry(fishers), cluster)
        report(Progress("Surveying its gradients", depth - len(passed), depth))
    return at_head, costs


def _backwards(
    stream: Stream, weights: Loaded, leaving: SpillMap | None, context: Context
) -> tuple[SpillMap, Weights, Costs]:
    """Take the gradients back through one part. Also returns its output Fishers and its prices.

    leaving: by a batch's first window, the gradients of the part's result. None for the head.
    """
    plan, layers, choices = context.plan, context.network.layers, context.plan.precisions.choices
    if leaving is None:
        linears = [head] if (head := plan.precisions.head) in choices else []
    else:
        linears = [p for p in context.layers if layers[p].kind == "linear" or p in choices]
    others = [p for p in context.layers if p in choices and layers[p].kind == "other"]
    linears = [path for path in linears if path not in others]
    tables = [path for path in choices if layers[path].kind == "table" and stream.index == 0]
    entering, stream = SpillMap(stream.budget), stream.in_batches(plan.sharing.gradient_windows)

    def terms_of(batch: Batch) -> Iterator[Weights]:
        state: list[mx.array] = []
        for positions in stream.position_runs(batch) if leaving is None else [None]:
            trace = stream.trace(weights, batch, Steer(positions=positions))
            if leaving is not None:
                at_output = leaving[batch[0]]
            elif positions is not None:
                at_output = [_at_logits(stream, batch, positions, plan.seed)]
            back = pull_through(
                stream,
                weights,
                batch,
                at_output,
                of_weights={f"{p}.weight": cast(mx.array, weights[f"{p}.weight"]) for p in others},
                of_outputs=[p for p in linears if p in trace.outputs and p not in trace.repeated],
                of_lookups=[path for path in tables if path in trace.lookups],
                seen=trace,
                positions=positions,
            )
            state = [a + b for a, b in zip(state, back.state, strict=True)] if state else back.state
            terms = {f"columns {p}": mx.square(by_token(g)).sum(0) for p, g in back.lookups.items()}
            for name, gradient in back.weights.items():  # where the inputs cannot be seen
                squares, path = mx.square(by_token(gradient)), name.removesuffix(".weight")
                terms |= {f"rows {path}": squares.sum(1), f"columns {path}": squares.sum(0)}
            for path, gradient in (back.outputs | {BLOCK_OUTPUT: at_output[0]}).items():
                if path in choices:
                    terms |= _price_terms(path, back.inputs[path], gradient)
                if context.recipe.sensitivity and leaving is not None and path not in trace.routes:
                    terms |= _fisher_terms(path, gradient, batch)
            del trace, back, at_output
            yield terms
        entering.put(batch[0], state)

    sums = context.cluster.all_sum(t for batch in stream.batches for t in terms_of(batch))
    if name := first_not_finite(sums):
        raise DistqError(
            f"The source's gradients are not finite at {name.partition(' ')[2]}. Check its "
            "weights, or pass --preset fast, without a size target."
        )
    fishers = {}
    for path in (name.removeprefix("half0 ") for name in sums if name.startswith("half0 ")):
        first = sums[f"half0 {path}"]
        fishers[path] = output_fisher.from_halves(first, sums.get(f"half1 {path}", 0 * first))
    mx.eval(fishers)
    floats = {**stream.network.expand(stream.outer, in_float32=False), **weights}
    priced = [p for p in dict.fromkeys(linears + others + tables) if p in choices]
    costs = {p: _prices(p, floats[f"{p}.weight"], sums, fishers.get(p), context) for p in priced}
    return entering, fishers, {path: prices for path, prices in costs.items() if prices}


def _at_logits(stream: Stream, batch: Batch, positions: slice, seed: int) -> mx.array:
    """The gradient at the logits of the loss on labels that the source itself draws."""

    def gradient(xp: Any, logits: Any, draws: Any) -> list[Any]:
        shares = xp.exp(logits - logits.max(-1, keepdims=True))
        reached = xp.cumsum(shares, -1)
        labels = (reached < draws * reached[:, -1:]).sum(-1, keepdims=True)
        return [shares / reached[:, -1:] - (xp.arange(shares.shape[1]) == labels)]

    randoms = (np.random.default_rng((seed, _LABEL_DRAW, window)) for window in batch)
    draws = np.concatenate([random.random(positions.stop)[positions] for random in randoms])
    logits = stream.logits(batch, positions)
    (found,) = compute.by_rows(gradient, logits, mx.array(draws[:, None].astype(np.float32)))
    return mx.unflatten(found, 0, (len(batch), -1))


def _fisher_terms(path: str, gradient: mx.array, batch: Batch) -> Weights:
    """Apart for even and odd windows. gradient: with the batch's tokens in order."""
    tokens, terms = by_token(gradient), {}
    if len(tokens) % len(batch):  # the rows of a layer that sees only some tokens
        batch = batch[:1]
    by_window = mx.unflatten(tokens, 0, (len(batch), -1))
    for half in sorted({window % 2 for window in batch}):
        own = mx.array([place for place, window in enumerate(batch) if window % 2 == half])
        terms[f"half{half} {path}"] = output_fisher.tile_products(by_window[own].flatten(0, 1))
    return terms


def _price_terms(path: str, inputs: mx.array, gradient: mx.array) -> Weights:
    """Each row's importance, and a Hessian that weighs tokens by theirs. Experts are pooled."""
    inputs = by_token(mx.broadcast_to(inputs, (*gradient.shape[:-1], inputs.shape[-1])))
    squares = mx.square(by_token(gradient))
    hessian = allocation.tile_hessians(inputs, squares.sum(1, keepdims=True))
    return {f"rows {path}": squares.sum(0), f"hessian {path}": hessian}


def _prices(
    path: str, weight: mx.array | Experts, sums: Weights, fisher: mx.array | None, context: Context
) -> dict[Precision, float]:
    """The expected KL at each precision. Empty for a layer that did not run."""
    plan, copies = context.plan, 1
    tokens = plan.work.sampled * plan.work.length
    if isinstance(weight, Experts):
        sampled = range(0, weight.shape[0], max(1, weight.shape[0] // _SAMPLED_EXPERTS))
        matrices = [weight.matrices(range(e, e + 1))[0] for e in sampled]
        weight, copies = mx.concatenate(matrices), len(sampled)
    weight, excess = weight.flatten(0, -2), dict[int, float]()
    if f"columns {path}" in sums:
        by_row = sums.get(f"rows {path}", mx.ones(len(weight)))
        by_column = sums[f"columns {path}"] / tokens
    elif f"hessian {path}" in sums:
        by_row, hessian = mx.tile(sums[f"rows {path}"], copies), sums[f"hessian {path}"] / tokens
        by_column = diagonal(hessian).reshape(-1)
        if context.recipe.compensation:
            excess = allocation.EXCESS_UNDER_GPTQ
            by_column = allocation.importance_under_gptq(hessian, tokens)
            by_column = by_column * (
                1 if fisher is None else output_fisher.share_left(fisher, weight)
            )
    else:
        return {}
    price = functools.partial(
        allocation.expected_costs, weight, by_row / (by_row.sum() + 1e-30), by_column
    )
    precisions = plan.precisions.choices[path]
    prices = zip(precisions, context.cluster.spread(price, precisions), strict=True)
    return {precision: kl * excess.get(precision.bits, 1) for precision, kl in prices}
