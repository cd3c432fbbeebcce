"""Round the head like any linear, but a run of rows at a time: it can be larger than a block."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import mlx.core as mx

from distq.cluster import Cluster
from distq.events import Listener
from distq.methods import statistics
from distq.methods.descent import in_groups
from distq.methods.grid import Rounded
from distq.methods.owners import Linear
from distq.methods.rounding import WEIGHTS_AT_ONCE
from distq.methods.statistics import Observation
from distq.methods.weights import Unpacked, Weights, to_float32
from distq.plan.planning import PartPlan, Plan
from distq.run.entries import Entry
from distq.run.timing import timed
from distq.stages.rounding import falling_back, pack, round_the_rest, rounder_for
from distq.stages.targets import by_token
from distq.tracing.call import Steer
from distq.tracing.streams import Bundle, Stream


@timed("embeddings")
def quantize(
    original: Stream, quantized: Stream, plan: Plan, cluster: Cluster, report: Listener
) -> Entry:
    """The outer arrays, all packed. The streams have passed every block."""
    if plan.calibrated_head(original.network) != "linear":
        return Entry(quantized.outer)
    path, part = str(plan.precisions.head), plan.of(None, original.network)
    wanted = original if plan.recipe.correction else None
    packed = calibrate(path, original.outer, quantized, wanted, part, cluster, report)
    return Entry(quantized.outer | packed)


def calibrate(
    path: str,
    outer: Weights,
    entering: Stream,
    wanted: Stream | None,
    plan: PartPlan,
    cluster: Cluster,
    report: Listener,
) -> Weights:
    """The head, packed. wanted: the stream whose logits it should give, if that is another."""

    def inputs_of(stream: Stream, bundle: Bundle) -> mx.array:
        return by_token(stream.trace({}, bundle, Steer(until=path)).inputs[path])

    def seen(windows: range) -> Iterator[Observation]:
        for bundle in entering.only(windows).bundles:
            inputs = inputs_of(entering, bundle)
            theirs = inputs_of(wanted, bundle) if wanted else None
            yield Observation(inputs, theirs, mx.ones((len(inputs), 1)))

    weight = outer[f"{path}.weight"]
    train = statistics.collect(seen(plan.train), weight.shape[1], cluster)
    rounder, factors = rounder_for(path, plan, cluster, report), None
    with falling_back(path, report):
        factors = rounder.factors(train.gram if train else None)

    def round_run(rows: mx.array) -> Rounded | None:
        if factors is None:
            return None
        # Run anew for each run of rows: a norm costs little, and its outputs would fill memory.
        held_out = seen(plan.held_out) if wanted else None
        linears = [Linear(rows, plan.layers[path])]
        return rounder.round_linears(linears, train, held_out, None, factors)[0][0]

    return in_runs(path, weight, round_run, plan, cluster)


def in_runs(
    path: str,
    weight: mx.array,
    round_run: Callable[[mx.array], Rounded | None],
    plan: PartPlan,
    cluster: Cluster,
) -> Weights:
    """A table, packed, and never whole in float32.

    Rows for which `round_run` gives None are rounded without statistics.
    """
    rows, runs, plan = weight.flatten(0, -2), [], replace(plan, layers={path: plan.layers[path]})
    for run in in_groups(len(rows), max(1, WEIGHTS_AT_ONCE // rows.shape[1])):
        part = to_float32(rows[run.start : run.stop])
        rounded = round_run(part)
        done = Unpacked({path: rounded}, {}) if rounded else Unpacked({}, {f"{path}.weight": part})
        runs.append(pack(round_the_rest(done, plan, cluster), plan))
    packed = {
        name: mx.concatenate([run[name] for run in runs]).reshape(*weight.shape[:-1], -1)
        for name in runs[0]
    }
    mx.eval(packed)
    return packed
