"""Fit `verify` into each rank's memory, or refuse it."""

import math
from collections.abc import Sequence

from distq.backend import device
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import amount
from distq.methods.rounding import WEIGHTS_AT_ONCE
from distq.tracing import window
from distq.tracing.model import TracedModel
from distq.tracing.network import Splits
from distq.tracing.spill import Budget
from distq.tracing.streams import LOGITS_AT_ONCE


def fit(models: Sequence[TracedModel], length: int, cluster: Cluster) -> Budget:
    """Cut the models' work up as far as is needed. Returns what is left for the streams."""
    network = models[0].network
    sizes = {name: math.prod(shape) for name, shape in network.shapes.items()}
    by_part: dict[int | None, int] = dict.fromkeys([None, *range(network.depth)], 0)
    for name, size in sizes.items():
        # Two models' tables are held as stored; a block is also expanded, but for its experts.
        part = network.part_of(name)
        by_part[part] += size * (4 if part is None else 2 if network.holds_experts(name) else 9)
    rows, width = network.layers[network.dataflow.head].shape if network.dataflow.head else (1, 1)
    forward = cluster.lead(lambda: window.measure(network, length, False)).forward
    logits = 16 * min(LOGITS_AT_ONCE, length * rows) + 10 * min(WEIGHTS_AT_ONCE, rows * width)
    needed = by_part.pop(None) + max(max(by_part.values()) + forward, logits) + device.GROWTH

    rooms = cluster.all_gather((device.room(), device.memory_per_rank()))
    for rank, (room, limit) in enumerate(rooms):
        if room < needed:
            ample = math.ceil(1.1 * (limit - room + needed) / 1e6)
            raise DistqError(
                f"Scoring needs {amount(limit - room + needed)} of memory on "
                f"{cluster.name_of(rank)}, which may use {amount(limit)}. Give it --max-memory "
                f"{ample}MB on a machine that has so much free."
            )
    splits, taken = Splits.within(min(rooms)[0] - needed, 20 * rows * width, width)
    for model in models:
        model.network.splits = splits
    return Budget(int(0.8 * (rooms[cluster.rank][0] - needed - taken)))
