"""Take the streams of the source and of the baselines to where the runs of blocks start.

While rank 0 surveys, the workers may do that ahead of it, each for a share of the windows. They
then read blocks that they will not quantize, so rank 0 is sent the checksums of all that they read.
"""

import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np

from distq.cluster import Cluster, wire
from distq.evaluate.baseline import Plain
from distq.parallel.channel import Channel, opened
from distq.plan.layouts import Layout
from distq.run.journal import checksum
from distq.run.output import Output
from distq.run.timing import timed
from distq.tracing.model import Check, TracedModel
from distq.tracing.streams import Stream
from distq.tracing.tables import thinned


def baselines(
    source: TracedModel, outputs: list[Output], stream: Stream, windows: np.ndarray
) -> list[Plain]:
    """Before block 0. stream: the source's, with its whole tables. A rotated one has none."""
    held_out = outputs[0].plan.held_out
    wanted = {bits for output in outputs if (bits := output.plan.baseline_bits)}
    widths = () if source.rotation else sorted(wanted)
    with timed("baseline"):
        return [Plain.begin(b, stream.only(held_out), windows[held_out.start :]) for b in widths]


@timed("forwarding")
def ahead(
    source: TracedModel, outputs: list[Output], windows: np.ndarray, channel: Channel
) -> None:
    """On a worker: send its share of the windows to each run's owner, as they reach that run."""
    plan, network, rank = outputs[0].plan, source.network, channel.cluster.rank
    layout, read = plan.sharing.layout, dict[str, str]()

    def noting(part: str) -> Check:
        return lambda arrays: read.update({part: checksum(arrays)})

    outer = source.read(None, noting("embeddings"))
    stream = plan.stream(network, outer, windows, Cluster(), channel.budget)
    # Whole batches are dealt out, so that a job has the same bytes whoever forwards.
    turns = itertools.cycle(one for one in layout.forwarders for _ in range(layout.shares[one]))
    stream = stream.only({w for batch in stream.batches if next(turns) == rank for w in batch})
    plain = baselines(source, outputs, stream, windows)
    stream = stream.with_outer(outer := thinned(outer, network, windows))
    for owner, run in list(layout.runs(network.depth).items())[1:]:
        for index in range(stream.index, run.start):
            block = source.read_block(index, stream.budget, -1, noting(f"block-{index}"))
            stream = stream.advanced(block.load())
            plain = [one.advanced(block) for one in plain]
            del block  # before the next is read
        channel.send_windows(stream, owner)
    for one in plain:
        channel.send_windows(one.stream, 0, f"{one.bits}-bit")
    channel.send(f"checksums {rank}", [read])


def arrived(plain: Plain, index: int, layout: Layout, channel: Channel) -> Plain:
    """On rank 0: a baseline as the workers have brought it to block `index`."""
    states = channel.receive_windows(layout.forwarders, f"{plain.bits}-bit")
    return replace(plain, stream=replace(plain.stream, states=states, index=index))


def checksums(layout: Layout, channel: Channel) -> defaultdict[str, dict[str, str]]:
    """On rank 0: by part, and then by a worker's name, the checksum of what it read ahead."""
    cluster, found = channel.cluster, defaultdict[str, dict[str, str]](dict)
    for worker in layout.forwarders if layout.ahead else ():
        for part, one in wire.load(opened(channel.receive(f"checksums {worker}", worker))).items():
            found[part][cluster.name_of(worker)] = one
    return found
