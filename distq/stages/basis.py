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
from distq.tracing.experts import Experts, Loaded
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
    report(Info("Basis: rotated. The source's adapters fit only without --rotation."))
    return source.turned(Rotation.from_json(entry.facts))


def _trial(
    source: TracedModel, rotation: Rotation, windows: np.ndarray, plan: Plan, budget: Budget
) -> float:
    """The rounding error with the rotation over that without, in a few rows of two blocks.

    It can lose, since moving the norms' gains into the layers undoes what AWQ would find there.
    """
    network, depth = source.network, source.network.depth
    fitted = plan.train[: max(1, _FITTED_TOKENS // plan.length)] or plan.held_out[:1]
    judging = plan.held_out[-max(1, _JUDGING_TOKENS // plan.length) :]
    stream = plan.stream(network, source.read(None), windows, Cluster(), budget)
    streams, logs = [stream.only(fitted), stream.only(judging)], []
    for index in range(depth // 2 + 1):
        weights, part = source.read_block(index, budget).load(), plan.of(index, network)
        readers: dict[str, list[str]] = {}  # by the norm that they follow
        for path in part.layers if index in (depth // 4, depth // 2) else ():
            if (turn := rotation.turns.get(f"{path}.weight")) and turn.norm:
                readers.setdefault(turn.norm, []).append(path)
        # Attention's in the one block, and the MLP's in the other.
        for norm in list(readers)[:1] if index < depth // 2 else list(readers)[-1:]:
            lead = min(readers[norm], key=lambda path: network.layers[path].kind != "linear")
            plain = [_inputs(stream, weights, lead) for stream in streams]
            rows = [_sampled(weights[f"{path}.weight"]) for path in readers[norm]]
            gain = cast(mx.array, weights[f"{norm}.weight"])
            gain = gain + rotation.turns[f"{norm}.weight"].offset
            train, held_out = (rotation.of(x / gain) for x in plain)
            turned = _errors([rotation.of(w * gain) for w in rows], train, held_out, part)
            logs += np.log(turned / _errors(rows, plain[0], plain[1], part)).tolist()
        if index < depth // 2:
            streams = [stream.advanced(weights) for stream in streams]
    return math.exp(np.mean(logs)) if logs and np.isfinite(logs).all() else math.inf


def _inputs(stream: Stream, weights: Loaded, path: str) -> mx.array:
    seen = []
    for bundle in stream.bundles:
        seen.append(by_token(stream.trace(weights, bundle, Steer(until=path)).inputs[path]))
        mx.eval(seen[-1])
    return mx.concatenate(seen)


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
