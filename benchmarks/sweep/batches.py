"""Run windows one by one and as a batch, which must not differ."""

from pathlib import Path

import numpy as np

from distq.cluster import Cluster
from distq.sources.locating import locate
from distq.tracing.model import TracedModel
from distq.tracing.streams import Stream
from distq.tracing.tables import thinned


def change_in_a_batch(source: Path, windows: np.ndarray) -> float:
    """The typical change in a logit, also from the thinned tables that a run of blocks gets."""
    model = TracedModel(locate(str(source)), False, Cluster())
    network, outer, logits = model.network, model.read(None), []
    batch = 1 if network.dataflow.window_axis is None else len(windows)
    for tables, together in ((outer, 1), (thinned(outer, network, windows), batch)):
        stream = Stream.begin(network, tables, windows, Cluster(), together=together)
        for index in range(network.depth):
            stream = stream.advanced(model.read_block(index, stream.budget).load())
        logits.append([stream.with_outer(outer).logits((w,), slice(None)) for w in stream.tokens])
    # Some models rule tokens out with -inf.
    return float(np.median(np.abs(np.subtract(*np.maximum(logits, -1e30))), axis=(1, 2)).max())
