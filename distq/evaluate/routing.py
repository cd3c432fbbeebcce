"""How often a checkpoint sends a token to the experts that the source sends it to."""

import numpy as np

from distq.cluster import Cluster
from distq.tracing.call import Steer
from distq.tracing.experts import Loaded
from distq.tracing.streams import Stream

Choices = list[np.ndarray]  # (tokens, experts a token), for each batch and mixture


def choices(stream: Stream, weights: Loaded) -> Choices:
    """The experts that the stream's next block chooses for this rank's windows. None is run."""
    network, found = stream.network, []
    for path in (path for path in network.mixtures if network.part_of(path) == stream.index):
        for batch in stream.batches:
            if mixed := stream.trace(weights, batch, Steer(until=path)).mixtures.get(path):
                found.append(np.asarray(mixed.choices).reshape(-1, mixed.choices.shape[-1]))
    return found


def agreement(ours: Choices, theirs: Choices, cluster: Cluster) -> float | None:
    """The share of choices that both models make, over all ranks. None without experts."""
    pairs = zip(ours, theirs, strict=True)
    same = sum(int((one[:, None] == other[:, :, None]).any(-1).sum()) for one, other in pairs)
    alike, total = np.sum(cluster.all_gather((same, sum(one.size for one in theirs))), axis=0)
    return float(alike / total) if total else None
