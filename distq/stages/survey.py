"""A pass through the source and back on a few windows, to learn where errors matter."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from distq.checkpoint.journal import Entry
from distq.errors import DistqError
from distq.events import Info, Progress
from distq.forecast.work import surveyed_windows
from distq.methods import allocation, factors, sensitivity
from distq.methods.draft import Weights
from distq.models.backward import pull_through
from distq.models.call import Steer, Trace
from distq.models.experts import Experts, Loaded
from distq.models.shelf import Shelf
from distq.models.streams import Stream
from distq.settings import Precision
from distq.stages.context import Context
from distq.stages.targets import by_token

BLOCK_OUTPUT = "block output"

_SAMPLED_EXPERTS = 4
_LABEL_DRAW = 2
_TASK = "Surveying the source"


class Survey:
    """Runs when a result is first needed that the journal does not hold, and only as far."""

    def __init__(self, context: Context, source: Stream) -> None:
        length = context.corpus.windows.shape[1]
        windows = context.train[: surveyed_windows(length)]
        self._context, self._start = context, source.only(windows).with_outer(source.outer)
        self._tokens = len(windows) * length
        self._ends: Stream | None = None
        self._costs: dict[str, dict[Precision, float]] = {}

    def settled(self) -> Context:
        """The context in which a size target has given each free layer its precision."""
        context, network = self._context, self._context.network
        target = context.settings.target_bytes(network.weight_count)
        if target is None:
            return context

        def allocate() -> Entry:
            self._run()
            chosen = context.cluster.lead(lambda: context.plan.choose(target, self._costs, network))
            return Entry(facts={path: [p.bits, p.group_size] for path, p in chosen.items()})

        entry, _ = context.ledger.step("plan", allocate)
        precisions = context.plan.precisions | {k: Precision(*v) for k, v in entry.facts.items()}
        counts = sorted(Counter(precision.bits for precision in precisions.values()).items())
        context.report(Info("Layers: " + ", ".join(f"{n} at {b} bits" for b, n in counts) + "."))
        return replace(context, plan=replace(context.plan, precisions=precisions, choices={}))

    def ends(self) -> Stream:
        """The source stream of the surveyed windows, at the head."""
        ends = self._ends or self._run()
        return ends.with_outer(ends.outer)  # so that the expanded table is not kept here

    def grams(self, index: int) -> Weights:
        """A block's output Grams by path, and its own as BLOCK_OUTPUT. Empty if not wanted."""
        ledger, name = self._context.ledger, f"survey-{index}"
        if not self._context.recipe.sensitivity:
            return {}
        if (entry := ledger.recall(name, ledger.root)) is None:
            self._run()
            entry = ledger.load(name)
        return entry.arrays

    def _run(self) -> Stream:
        with self._context.timed("survey"):
            return self._there_and_back()

    def _there_and_back(self) -> Stream:
        context, network = self._context, self._context.network
        backward = context.recipe.sensitivity or bool(context.plan.choices)
        total = network.depth * (3 if backward else 1)
        stream, entries = self._start.with_outer(self._start.outer), []
        for index in range(network.depth):
            context.report(Progress(_TASK, index, total))
            if backward:
                entries.append(stream.on_disk())
            stream = stream.advanced(context.source.read_block(index, context.store).load())
        self._ends = stream.with_outer(stream.outer)
        with context.timed("head"):
            pulls = self._measure(stream, {}, None) if backward else None
        while entries:
            context.report(Progress(_TASK, total - 2 * len(entries), total))
            stream = entries.pop()
            weights = context.source.read_block(stream.index, context.store).load()
            pulls = self._measure(stream, weights, pulls)
        context.report(Progress(_TASK, total, total))
        return self._ends

    def _measure(self, stream: Stream, weights: Loaded, pulls: Shelf | None) -> Shelf:
        """Carry the gradients back through one part, and keep what they say of its layers.

        pulls: by window, the gradients of the state that leaves the part. None for the head.
        """
        context, index = self._context, stream.index
        layers, plan = context.network.layers, context.plan
        if pulls is None:
            linears = [plan.head] if plan.head in plan.choices else []
        else:
            linears = [
                path
                for path in context.precisions(index)
                if layers[path].kind == "linear" or path in plan.choices
            ]
        tables = [path for path in plan.choices if layers[path].kind == "table" and index == 0]
        wants_grams = context.recipe.sensitivity and pulls is not None
        earlier = Shelf(context.store)

        def terms_of(window: int) -> Iterator[Weights]:
            state: list[mx.array] = []
            for positions in stream.position_runs(window) if pulls is None else [None]:
                trace = stream.trace(weights, window, Steer(positions=positions))
                if pulls is not None:
                    pull = pulls[window]
                elif positions is not None:
                    pull = [_label_pull(context, stream, window, positions)]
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
                state = (
                    [a + b for a, b in zip(state, back.state, strict=True)] if state else back.state
                )
                yield {
                    f"lookup {p}": mx.square(by_token(g)).sum(0) for p, g in back.lookups.items()
                }
                for path, g in (back.outputs | {BLOCK_OUTPUT: pull[0]}).items():
                    if path in plan.choices:
                        yield _cost_terms(trace, path, g)
                    if wants_grams and path not in trace.routes:
                        yield {f"half{window % 2} {path}": sensitivity.tile_products(by_token(g))}
            earlier.put(window, state)

        sums = context.cluster.all_sum(t for window in stream.tokens for t in terms_of(window))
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
        if wants_grams:
            context.ledger.record(f"survey-{index}", Entry(grams), context.ledger.root)
        for path in filter(plan.choices.__contains__, linears + tables):
            weight = {**stream.expanded_outer, **weights}[f"{path}.weight"]
            costs = _costs(context, path, weight, sums, grams.get(path), self._tokens)
            layer = self._costs.setdefault(path, {})
            # A tied table costs twice: as the head, and as a lookup.
            layer |= {precision: layer.get(precision, 0) + c for precision, c in costs.items()}
        return earlier


def _label_pull(context: Context, stream: Stream, window: int, positions: slice) -> mx.array:
    """The gradient at the logits of the loss on labels that the source itself draws."""
    shares = stream.probabilities(window, positions)
    random = np.random.default_rng((context.settings.seed, _LABEL_DRAW, window))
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
    context: Context,
    path: str,
    weight: mx.array | Experts,
    sums: Weights,
    gram: mx.array | None,
    tokens: int,
) -> dict[Precision, float]:
    cluster, copies = context.cluster, 1
    if isinstance(weight, Experts):
        sampled = range(0, weight.shape[0], max(1, weight.shape[0] // _SAMPLED_EXPERTS))
        weight, copies = mx.concatenate([weight.matrix(e) for e in sampled]), len(sampled)
    if f"lookup {path}" in sums:
        rows, columns = mx.ones(len(weight)), sums[f"lookup {path}"] / tokens
    elif f"gram {path}" in sums:
        rows = mx.tile(sums[f"rows {path}"], copies)
        inputs = factors.damp(sums[f"gram {path}"] / tokens, tokens)
        columns = mx.diag(inputs)
        if context.recipe.compensation:
            columns = factors.factorise(inputs, cluster).importance
            if gram is not None:
                columns = columns * sensitivity.share_left(gram, weight, cluster)
    else:
        return {}
    rows = rows / (rows.sum() + 1e-30)
    return allocation.expected_costs(weight, rows, columns, context.plan.choices[path], cluster)
