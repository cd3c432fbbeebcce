"""Quantize what lies outside the blocks, but for an untied head, which waits for its inputs."""

from distq.cluster import Cluster
from distq.events import Listener
from distq.methods.weights import Unpacked
from distq.plan.planning import Plan
from distq.run.entries import Entry
from distq.run.timing import timed
from distq.stages import head
from distq.stages.rounding import pack
from distq.tracing.streams import Stream


@timed("embeddings")
def quantize(
    original: Stream, at_head: Stream | None, plan: Plan, cluster: Cluster, report: Listener
) -> Entry:
    """at_head: the source's stream after the blocks, for a tied table that is calibrated."""
    network, outer = original.network, original.outer
    part, calibrated = plan.of(None, network), plan.calibrated_head(network)
    stored = part.split_precise(network.expand(outer))[1]
    for path in part.layers:
        if path != plan.precisions.head or not calibrated:
            stored |= head.in_runs(path, outer[f"{path}.weight"], lambda _: None, part, cluster)
        elif calibrated == "table":
            assert at_head is not None
            # Anew, so that the expanded table does not outlive this.
            entering = at_head.with_outer(outer)
            stored |= head.calibrate(path, outer, entering, None, part, cluster, report)
    rest = {name: array for name, array in outer.items() if name not in stored}
    return Entry(stored | pack(Unpacked({}, rest), part))
