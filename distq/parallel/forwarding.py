"""Workers forward the source's stream, each a share of its windows, while rank 0 surveys.

They read blocks that they will not quantize, so rank 0 is sent the checksums of all that they read.
"""

import itertools
from collections import defaultdict

import numpy as np

from distq.cluster import Cluster, wire
from distq.parallel.channel import Channel, opened
from distq.plan.planning import Plan
from distq.run.journal import checksum
from distq.run.timing import timed
from distq.tracing.model import Check, TracedModel
from distq.tracing.tables import thinned


@timed("forwarding")
def ahead(source: TracedModel, plan: Plan, windows: np.ndarray, channel: Channel) -> None:
    """On a worker: send its share of the windows to each run's owner, as they reach that run."""
    network, layout, rank = source.network, plan.sharing.layout, channel.cluster.rank
    read: dict[str, str] = {}

    def noting(part: str) -> Check:
        return lambda arrays: read.update({part: checksum(arrays)})

    outer = thinned(source.read(None, noting("embeddings")), network, windows)
    stream = plan.stream(network, outer, windows, Cluster(), channel.budget)
    # Whole batches are dealt out, so that a job has the same bytes whoever forwards.
    turns = itertools.cycle(one for one in layout.forwarders for _ in range(layout.shares[one]))
    stream = stream.only({w for batch in stream.batches if next(turns) == rank for w in batch})
    for owner, run in list(layout.runs(network.depth).items())[1:]:
        for index in range(stream.index, run.start):
            check = noting(f"block-{index}")
            stream = stream.advanced(source.read_block(index, stream.budget, -1, check).load())
        channel.send_windows(stream, owner)
    channel.send(f"checksums {rank}", [read])


def checksums(channel: Channel) -> defaultdict[str, dict[str, str]]:
    """On rank 0: by part, and then by a worker's name, the checksum of what it forwarded with."""
    cluster, found = channel.cluster, defaultdict[str, dict[str, str]](dict)
    for worker in range(1, cluster.size):
        for part, one in wire.load(opened(channel.receive(f"checksums {worker}", worker))).items():
            found[part][cluster.name_of(worker)] = one
    return found
