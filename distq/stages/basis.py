"""Choose the basis that the source is read in. It changes weights, not what they compute."""

import math
from collections import Counter
from dataclasses import replace
from typing import cast

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.events import Info, Listener
from distq.methods import statistics
from distq.methods.owners import Linear
from distq.methods.rotation import Rotation
from distq.methods.rounding import Absorber, Rounder
from distq.plan.planning import PartPlan, Plan
from distq.run.entries import Entry
from distq.run.size import Size
from distq.run.timing import timed
from distq.stages.targets import by_token
from distq.tracing.call import Steer
from distq.tracing.experts import Experts
from distq.tracing.model import TracedModel
from distq.tracing.residual import DoesNotFold, find_rotation
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream

_FITTED_TOKENS, _JUDGING_TOKENS, _SAMPLED_ROWS = 4096, 1024, 64
# The trial has little text, and cannot see what the layers that write gain, so it understates.
_MOST_RATIO = 1.25


@timed("basis")
def chosen(
    source: TracedModel,
    windows: np.ndarray,
    sizes: list[Size],
    budget: Budget,
    cluster: Cluster,
    report: Listener,
) -> TracedModel:
    plan = sizes[0].plan
    if not (plan.recipe.rotation and plan.work.may_rotate):
        return source

    def found() -> Entry:
        try:
            if source.files.tower or source.files.draft_names():
                raise DoesNotFold("a vision tower or a draft head relies on it")
            if any(size.plan.precisions.kept for size in sizes):
                raise DoesNotFold("experts are kept as they are")
            alone = source.on(Cluster())
            rotation = find_rotation(alone, windows[0], plan.seed, budget, report)
            if (ratio := _trial(alone, rotation, windows, plan, budget)) >= _MOST_RATIO:
                raise DoesNotFold(
                    f"a trial gave {ratio - 1:.0%} more error on held-out text with it"
                )
        except (DoesNotFold, FloatingPointError) as reason:
            return Entry(facts={"why not": str(reason)})
        return Entry(facts=rotation.as_json())

    known = [size.journal.resume("basis") for size in sizes]
    entry = next(filter(None, known), None) or cluster.lead(found)
    for size in (size for size, own in zip(sizes, known, strict=True) if own is None):
        size.journal.record("basis", entry)
    if "why not" in entry.facts:
        report(Info(f"Basis: the residual stream is not rotated, as {entry.facts['why not']}."))
        return source
    report(Info("Basis: rotated. The source's adapters will not fit; --no-rotation keeps them."))
    return source.turned(Rotation.from_json(entry.facts))


def _trial(
    source: TracedModel, rotation: Rotation, windows: np.ndarray, plan: Plan, budget: Budget
) -> float:
    """The rounding error with the rotation over that without, in a few rows of two blocks.

    It can lose, since moving the norms' gains into the layers undoes what AWQ would find there.
    """
    network, depth = source.network, source.network.depth
    fitted = (
        windows[plan.train[: max(1, _FITTED_TOKENS // plan.length)]] if plan.train else windows[:1]
    )
    judging = windows[plan.held_out[-max(1, _JUDGING_TOKENS // plan.length) :]]
    stream = Stream.begin(
        network, source.read(None), np.vstack([fitted, judging]), Cluster(), budget
    )
    logs = []
    for index in range(depth // 2 + 1):
        weights, part = source.read_block(index, budget).load(), plan.of(index, network)
        readers: dict[str, list[str]] = {}  # by the norm that they follow
        for path in part.layers if index in (depth // 4, depth // 2) else ():
            if (turn := rotation.turns.get(f"{path}.weight")) and turn.norm:
                readers.setdefault(turn.norm, []).append(path)
        # Attention's in the one block, and the MLP's in the other.
        for norm, paths in (
            list(readers.items())[:1] if index < depth // 2 else list(readers.items())[-1:]
        ):
            lead = min(paths, key=lambda path: network.layers[path].kind != "linear")
            seen = [
                by_token(stream.trace(weights, w, Steer(until=lead)).inputs[lead])
                for w in stream.tokens
            ]
            train, held_out = (
                mx.concatenate(x) for x in (seen[: len(fitted)], seen[len(fitted) :])
            )
            rows = [_sampled(weights[f"{path}.weight"]) for path in paths]
            gain = (
                cast(mx.array, weights[f"{norm}.weight"]) + rotation.turns[f"{norm}.weight"].offset
            )
            turned = [
                rotation.of(x) for x in (train / gain, held_out / gain, *(w * gain for w in rows))
            ]
            ratios = _errors(turned[2:], turned[0], turned[1], part) / _errors(
                rows, train, held_out, part
            )
            logs += np.log(ratios).tolist()
        stream = stream.advanced(weights)
    return math.exp(np.mean(logs)) if logs and np.isfinite(logs).all() else math.inf


def _sampled(weight: mx.array | Experts) -> mx.array:
    rows = weight.expand(weight.runs[0]).flatten(0, 1) if isinstance(weight, Experts) else weight
    return rows[:: -(-len(rows) // _SAMPLED_ROWS)]


def _errors(
    rows: list[mx.array], train: mx.array, held_out: mx.array, plan: PartPlan
) -> np.ndarray:
    """Of each weight's outputs, after the stages of the plan that need nothing but H."""
    width, precision = train.shape[1], Counter(plan.layers.values()).most_common(1)[0][0]
    seen = statistics.Observation(train, None, mx.ones((len(train), 1)))
    rounder = Rounder(replace(plan.recipe, anneal_steps=0), plan.dtype, Cluster(), lambda _: None)
    rounded, scales = rounder.round_linears(
        [Linear(weight, precision) for weight in rows],
        statistics.collect([seen], width, Cluster()),
        None,
        Absorber(mx.arange(width), lambda scales: scales),
    )
    misses = (
        held_out @ (one.expand() / scales - w).T for one, w in zip(rounded, rows, strict=True)
    )
    return np.array([float(mx.square(miss).sum()) + 1e-30 for miss in misses])
