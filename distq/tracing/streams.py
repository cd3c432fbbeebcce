"""A rank's windows, part of the way through one model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from distq.backend import device
from distq.cluster import Cluster
from distq.methods.weights import Weights
from distq.tracing.call import PLAINLY, Steer, Trace
from distq.tracing.experts import Loaded
from distq.tracing.network import Network
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.trees import State

LOGITS_AT_ONCE = 2**24
Cached = Callable[[int], Steer]  # by window, results inside a block that need no computing again


@dataclass(frozen=True)
class Stream:
    """Windows waiting to enter block `index`, or the head if that is the network's depth.

    outer: the stored arrays outside the blocks, such as embeddings.
    tokens, states: by window number. `tokens` lists the windows that this rank has.
    """

    network: Network
    outer: Weights
    tokens: dict[int, mx.array]
    states: Mapping[int, State]
    index: int
    expanded_outer: Weights
    budget: Budget
    length: int

    @staticmethod
    def begin(
        network: Network,
        outer: Weights,
        windows: np.ndarray,
        cluster: Cluster,
        budget: Budget | None = None,
    ) -> "Stream":
        """windows: (count, length). A shorter one is padded with -1, which is never run."""
        tokens = {i: mx.array(ids[ids >= 0]) for i, ids in enumerate(windows) if cluster.owns(i)}
        budget = budget or Budget(device.memory_per_rank() // 4)
        states = dict.fromkeys(tokens)
        return Stream(
            network, outer, tokens, states, 0, network.expand(outer), budget, windows.shape[1]
        )

    def trace(
        self, weights: Loaded, window: int, steer: Steer = PLAINLY, state: State = None
    ) -> Trace:
        weights, state = {**self.expanded_outer, **weights}, state or self.states[window]
        return self.network.trace(
            self.index, weights, self.outer, self.tokens[window], state, steer
        )

    def position_runs(self, window: int) -> list[slice]:
        """Runs of positions whose logits are few enough to hold."""
        head, length = self.network.dataflow.head, self.tokens[window].size
        step = length if head is None else LOGITS_AT_ONCE // self.network.layers[head].shape[0]
        return [slice(start, min(start + step, length)) for start in range(0, length, step)]

    def logits(self, window: int, positions: slice) -> np.ndarray:
        """(positions, vocabulary), once the stream has passed every block."""
        return np.asarray(self.trace({}, window, Steer(positions=positions)).result[0])

    def logit_chunks(self, window: int) -> Iterator[np.ndarray]:
        return (self.logits(window, positions) for positions in self.position_runs(window))

    def probabilities(self, window: int, positions: slice) -> np.ndarray:
        """The softmax of the logits. In NumPy, whose exp is far quicker on a CPU."""
        logits = self.logits(window, positions)
        shares: np.ndarray = logits - logits.max(-1, keepdims=True)
        np.exp(shares, out=shares)
        shares /= shares.sum(-1, keepdims=True)
        return shares

    def advanced(self, weights: Loaded, cached: Cached | None = None) -> "Stream":
        """The stream after its block."""
        states = SpillMap(self.budget)
        for window in self.tokens:
            steer = cached(window) if cached else PLAINLY
            states.put(window, self.trace(weights, window, steer).result)
        return self.arrived(states)

    def arrived(self, states: Mapping[int, State]) -> "Stream":
        # Expanding anew frees the float32 tables, which stay lazy until the head needs them.
        return replace(self, states=states, index=self.index + 1).with_outer(self.outer)

    def with_outer(self, outer: Weights) -> "Stream":
        return replace(self, outer=outer, expanded_outer=self.network.expand(outer))

    def only(self, windows: range) -> "Stream":
        return replace(self, tokens={w: ids for w, ids in self.tokens.items() if w in windows})

    def on_disk(self) -> "Stream":
        states = SpillMap(self.budget)
        for window in self.tokens:
            states.spill(window, self.states[window])
        return replace(self, states=states)

    def moved(self, destinations: Mapping[int, int], cluster: Cluster) -> "Stream":
        """Only these windows, each on the rank named for it."""
        tokens, states = {}, SpillMap(self.budget)
        for window, destination in destinations.items():
            mine = (self.tokens[window], self.states[window]) if cluster.owns(window) else None
            arrived = cluster.carry(mine, cluster.owner(window), destination)
            if destination == cluster.rank:
                tokens[window] = arrived[0]
                states.put(window, arrived[1])
        return replace(self, tokens=tokens, states=states)
