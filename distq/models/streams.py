"""A rank's windows, part of the way through one model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.methods.draft import Weights
from distq.models.network import Network, State, Trace, arrays_of


@dataclass(frozen=True)
class Stream:
    """Windows waiting to enter block `index`, or the head if that is the network's depth.

    outer: the stored arrays outside the blocks, such as embeddings.
    tokens, states: by window number, for the windows that this rank owns.
    """

    network: Network
    outer: Weights
    tokens: dict[int, mx.array]
    states: dict[int, State]
    index: int
    expanded_outer: Weights

    @staticmethod
    def begin(network: Network, outer: Weights, windows: np.ndarray, cluster: Cluster) -> "Stream":
        tokens = {i: mx.array(window) for i, window in enumerate(windows) if cluster.owns(i)}
        return Stream(network, outer, tokens, dict.fromkeys(tokens), 0, network.expand(outer))

    def trace(
        self,
        weights: Weights,
        window: int,
        inputs: Mapping[str, mx.array] | None = None,
        outputs: Mapping[str, mx.array] | None = None,
    ) -> Trace:
        weights = self.expanded_outer | weights
        tokens, state = self.tokens[window], self.states[window]
        return self.network.trace(self.index, weights, tokens, state, inputs, outputs)

    def logits(self, window: int) -> mx.array:
        """(length, vocabulary), once the stream has passed every block."""
        logits: mx.array = self.trace({}, window).result
        return logits[0]

    def logit_chunks(self, window: int) -> Iterator[np.ndarray]:
        """(positions, vocabulary), a run of positions at a time, so that memory stays bounded."""
        yield np.asarray(self.logits(window))

    def probabilities(self, window: int) -> np.ndarray:
        """The softmax of the logits. In NumPy, whose exp is far quicker on a CPU."""
        shares = np.array(self.logits(window))
        shares -= shares.max(-1, keepdims=True)
        np.exp(shares, out=shares)
        shares /= shares.sum(-1, keepdims=True)
        return shares

    def advanced(self, weights: Weights) -> "Stream":
        """The stream after passing through its block."""
        states = {}
        for window in self.tokens:
            states[window] = self.trace(weights, window).result
            mx.eval(arrays_of(states[window]))
        return self.arrived(states)

    def arrived(self, states: dict[int, State]) -> "Stream":
        # Expanding anew frees the float32 tables, which stay lazy until the head needs them.
        return replace(self, states=states, index=self.index + 1).with_outer(self.outer)

    def with_outer(self, outer: Weights) -> "Stream":
        return replace(self, outer=outer, expanded_outer=self.network.expand(outer))

    def only(self, windows: range) -> "Stream":
        tokens = {window: ids for window, ids in self.tokens.items() if window in windows}
        return replace(self, tokens=tokens, states={w: self.states[w] for w in tokens})
