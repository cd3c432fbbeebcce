"""A rank's windows, part of the way through one model."""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from distq.backend import device
from distq.cluster import Cluster
from distq.methods.weights import Weights
from distq.sources.weights import Dtypes
from distq.tracing.call import FLOAT32, PLAINLY, Steer, Trace
from distq.tracing.experts import Loaded
from distq.tracing.network import Network
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.trees import State, arrays_of, hidden, with_arrays

LOGITS_AT_ONCE = 2**24
Batch = tuple[int, ...]  # windows of one length, which run as one batch
Cached = Callable[[Batch], Steer]  # results inside a block that need no computing again


@dataclass(frozen=True)
class Stream:
    """Windows waiting to enter block `index`, or the head if that is the network's depth.

    outer: the stored arrays outside the blocks, such as embeddings.
    tokens, states: by window number. `tokens` lists the windows that this rank has.
    batches: the same windows, as they run together.
    dtypes: of the passes. exact: the windows that run in float32 all the same, as does the head.
    With None, neither does.
    """

    network: Network
    outer: Weights
    tokens: dict[int, mx.array]
    states: Mapping[int, State]
    index: int
    expanded_outer: Weights
    budget: Budget
    length: int
    batches: list[Batch]
    dtypes: Dtypes = FLOAT32
    exact: range | None = None

    @staticmethod
    def begin(
        network: Network,
        outer: Weights,
        windows: np.ndarray,
        cluster: Cluster,
        budget: Budget | None = None,
        together: int = 1,
        held_out: range = range(0),
        dtypes: Dtypes = FLOAT32,
    ) -> "Stream":
        """windows: (count, length). A shorter one is padded with -1, which is never run.

        together: the most windows in a batch. Those `held_out` have batches of their own, and run
        in float32: the noise of 16 bits would hide what 8-bit weights lose.
        """
        tokens = {i: mx.array(ids[ids >= 0]) for i, ids in enumerate(windows) if cluster.owns(i)}
        budget = budget or Budget(device.memory_per_rank() // 4)
        states, expanded = dict.fromkeys(tokens), network.expand(outer)
        alike = (
            tuple(g)
            for _, g in itertools.groupby(tokens, lambda w: (w in held_out, len(tokens[w])))
        )
        batches = [some[i : i + together] for some in alike for i in range(0, len(some), together)]
        length = windows.shape[1]
        return Stream(
            network, outer, tokens, states, 0, expanded, budget, length, batches, dtypes, held_out
        )

    def trace(
        self, weights: Loaded, windows: int | Batch, steer: Steer = PLAINLY, state: State = None
    ) -> Trace:
        batch = (windows,) if isinstance(windows, int) else windows
        weights, state = {**self.expanded_outer, **weights}, state or self.state(batch)
        tokens = mx.stack([self.tokens[window] for window in batch])
        at_head = self.index == self.network.depth
        is_exact = self.exact is not None and (at_head or batch[0] in self.exact)
        steer = replace(steer, dtypes=FLOAT32 if is_exact else self.dtypes)
        return self.network.trace(self.index, weights, self.outer, tokens, state, steer)

    def hidden(self, batch: Batch) -> mx.array:
        return hidden(self.state(batch))

    def keep(self, state: State, batch: Batch, states: SpillMap, *also: object) -> None:
        """Evaluate a batch's result, and store it in `states` by window."""
        arrays = arrays_of(state)
        apart = [
            mx.split(array, len(batch), axis) if array.ndim and batch[1:] else [array] * len(batch)
            for array, axis in zip(arrays, self._axes(), strict=False)
        ]
        mx.eval(apart, also)
        for window, own in zip(batch, zip(*apart, strict=True), strict=True):
            states.put(window, with_arrays(state, own))

    def state(self, batch: Batch) -> State:
        states = [self.states[window] for window in batch]
        if len(states) == 1:
            return states[0]
        alike = zip(*map(arrays_of, states), self._axes(), strict=False) if states[0] else ()
        joined = [mx.concatenate(a, axis) if a[0].ndim else a[0] for *a, axis in alike]
        return with_arrays(states[0], joined)

    def _axes(self) -> Iterator[int]:
        """Along which each of a state's arrays holds the windows."""
        return itertools.chain([self.network.dataflow.window_axis or 0], itertools.repeat(0))

    def position_runs(self, batch: Batch) -> list[slice]:
        """Runs of positions whose logits are few enough to hold."""
        head, length = self.network.dataflow.head, self.tokens[batch[0]].size
        if head is None:  # the model makes its logits in a way of its own, and all at once
            return [slice(0, length)]
        step = max(1, LOGITS_AT_ONCE // self.network.layers[head].shape[0] // len(batch))
        return [slice(start, min(start + step, length)) for start in range(0, length, step)]

    def logits(self, batch: Batch, positions: slice) -> mx.array:
        """(tokens, vocabulary), window after window, once the stream has passed every block."""
        logits: mx.array = self.trace({}, batch, Steer(positions=positions)).result
        logits = logits[:, positions] if self.network.dataflow.head is None else logits
        return logits.flatten(0, 1).astype(mx.float32)

    def advanced(self, weights: Loaded, cached: Cached | None = None) -> "Stream":
        """The stream after its block."""
        states = SpillMap(self.budget)
        for batch in self.batches:
            steer = cached(batch) if cached else PLAINLY
            self.keep(self.trace(weights, batch, steer).result, batch, states)
        return self.arrived(states)

    def arrived(self, states: Mapping[int, State]) -> "Stream":
        # Expanding anew frees the float32 tables, which stay lazy until the head needs them.
        return replace(self, states=states, index=self.index + 1).with_outer(self.outer)

    def with_outer(self, outer: Weights) -> "Stream":
        return replace(self, outer=outer, expanded_outer=self.network.expand(outer))

    def running_in(self, dtypes: Dtypes) -> "Stream":
        """The stream in float16, if the checkpoint is, so that an overflow shows."""
        return replace(self, dtypes=dtypes, exact=None) if dtypes.main == "float16" else self

    def only(self, windows: Container[int]) -> "Stream":
        batches = [tuple(w for w in batch if w in windows) for batch in self.batches]
        tokens = {w: ids for w, ids in self.tokens.items() if w in windows}
        return replace(self, tokens=tokens, batches=list(filter(None, batches)))

    def in_batches(self, size: int) -> "Stream":
        """The same windows, in batches of at most so many."""
        batches = [b[i : i + size] for b in self.batches for i in range(0, len(b), size)]
        return replace(self, batches=batches)

    def on_disk(self) -> "Stream":
        states = SpillMap(self.budget)
        for window in self.tokens:
            states.spill(window, self.states[window])
        return replace(self, states=states)
