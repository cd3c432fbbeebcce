"""What blocks need of the arrays outside them, which is far less than the tables."""

import mlx.core as mx
import numpy as np

from distq.methods.affine import LEAVES
from distq.methods.weights import Weights
from distq.tracing.call import lookup_of
from distq.tracing.network import Network


def thinned(outer: Weights, network: Network, windows: np.ndarray) -> Weights:
    """Without the head, and with only those rows of a table that these windows look up."""
    flow, ids, kept = network.dataflow, np.unique(windows[windows >= 0]), dict(outer)
    for path in sorted({*flow.by_token, str(flow.head)} - flow.exposed):
        if f"{path}.weight" not in outer:
            continue
        if path in flow.by_token:
            places = np.zeros(network.layers[path].shape[0], np.int32)
            places[ids] = np.arange(len(ids))
            kept[f"{lookup_of(path)}.places"] = mx.array(places)
        elif network.layers[path].kind == "table":
            continue
        for leaf in (leaf for leaf in LEAVES if f"{path}.{leaf}" in outer):
            whole = kept.pop(f"{path}.{leaf}")
            if path in flow.by_token:
                kept[f"{lookup_of(path)}.{leaf}"] = whole[mx.array(ids)]
    mx.eval(kept)
    return kept
