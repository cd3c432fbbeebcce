"""Find by probing which parameters read and write the residual stream, and prove that they do."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.events import Listener, Progress
from distq.methods.rotation import Rotation, Turn
from distq.methods.weights import Weights
from distq.tracing.experts import Loaded
from distq.tracing.model import TracedModel
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream
from distq.tracing.trees import arrays_of, close, hidden, noise, with_arrays

_PROBE_TOKENS = 8
# Turned weights are held in float16, and a router that is nearly undecided may then choose anew.
_TOLERANCE, _SHARE_OF_TOKENS = 0.01, 0.7


class DoesNotFold(Exception):
    """The model cannot be rotated. The text says why."""


def find_rotation(
    source: TracedModel, window: np.ndarray, seed: int, budget: Budget, report: Listener
) -> Rotation:
    """A rotation that each part has been seen to follow. It reads the whole source, on one rank."""
    network, outer = source.network, source.read(None)
    head = network.dataflow.head
    if head is None or network.layers[head].kind != "linear":
        raise DoesNotFold("the head is tied to the embeddings")
    width, rotation = network.layers[head].shape[-1], Rotation(seed, {})
    for path, layer in network.layers.items():
        if (layer.part, layer.kind, layer.shape[-1]) == (None, "table", width):
            rotation.turns[f"{path}.weight"] = Turn("columns")
    plain = Stream.begin(network, outer, window[None, :_PROBE_TOKENS], Cluster())
    turned = plain.with_outer(rotation.applied(outer, outer))
    for index in range(network.depth):
        report(Progress("Finding a basis", index, network.depth))
        block = source.read_block(index, budget)
        rotation.turns.update(_turns(plain, block.load(), width))
        before, plain = plain, plain.advanced(block.load())
        turned = turned.advanced(block.turned(rotation).load())
        ours, theirs = hidden(turned.states[0]), hidden(plain.states[0])
        entry = hidden(before.states[0]) if index else mx.zeros_like(theirs)
        if theirs.shape[-1] != width or not _agree(
            ours - rotation.of(entry), rotation.of(theirs - entry)
        ):
            raise DoesNotFold(f"block {index} would change")
        # From the source's state, so that each block answers for itself.
        state = turned.states[0]
        turned = replace(
            turned, states={0: with_arrays(state, [rotation.of(theirs), *arrays_of(state)[1:]])}
        )
    report(Progress("Finding a basis", network.depth, network.depth))
    rotation.turns.update(last := _readers(plain, plain.expanded_outer, width))
    turned = turned.with_outer(turned.outer | rotation.applied({n: outer[n] for n in last}, outer))
    ours, theirs = (stream.trace({}, 0).result for stream in (turned, plain))
    if not _agree(*(x - x.mean(-1, keepdims=True) for x in (ours, theirs))):
        raise DoesNotFold("the head would change")
    return rotation


def _turns(probe: Stream, weights: Loaded, width: int) -> dict[str, Turn]:
    """How a block's parameters turn. One with a row a channel, and no norm before it, writes."""
    turns, network = _readers(probe, weights, width), probe.network
    routed = next((turn for name, turn in turns.items() if network.holds_experts(name)), None)
    for name in (name for name in weights if name not in turns and name.endswith("weight")):
        shape, path = network.shapes[name], name.removesuffix(".weight")
        if path in network.layers and shape[-2] == width:
            turns[name] = Turn("rows")
            turns |= {f"{path}.bias": Turn("columns")} if f"{path}.bias" in weights else {}
        elif routed and len(shape) == 2 and shape[-1] == width:  # a router that is no linear
            turns[name] = routed
    return turns


def _readers(probe: Stream, weights: Loaded, width: int) -> dict[str, Turn]:
    """The norms whose output some layers read as it is, and those layers."""
    vectors = {n: w for n, w in weights.items() if isinstance(w, mx.array) and w.shape == (width,)}
    turns: dict[str, Turn] = {}
    ones, gains = mx.ones(width), 2 + noise((width,))

    def inputs_with(norm: str, weight: mx.array) -> Weights:
        unbiased = {f"{norm}.bias": 0 * ones} if f"{norm}.bias" in vectors else {}
        return probe.trace({**weights, **unbiased, f"{norm}.weight": weight}, 0).inputs

    for norm in (name.removesuffix(".weight") for name in vectors if name.endswith(".weight")):
        flat, uneven = inputs_with(norm, ones), inputs_with(norm, gains)
        for path, x in flat.items():
            for offset in (
                (0.0, 1.0) if x.shape[-1] == width and f"{path}.weight" in weights else ()
            ):
                if _has_rows_of(uneven[path], x * (gains + offset) / (1 + offset)):
                    turns[f"{path}.weight"] = Turn("columns", norm, offset)
                    turns[f"{norm}.weight"] = Turn("gain", norm, offset)
                    if f"{norm}.bias" in vectors:
                        turns[f"{norm}.bias"] = Turn("bias", norm, offset)
    return turns


def _has_rows_of(found: mx.array, expected: mx.array) -> bool:
    """Whether the arrays have the same rows in any order, as routing may reorder them."""
    if found.shape != expected.shape:
        return False
    found, expected = (x.reshape(-1, x.shape[-1]) for x in (found, expected))
    return close(*(mx.square(x).sum(0) for x in (found, expected)))


def _agree(found: mx.array, expected: mx.array) -> bool:
    miss, size = mx.square(found - expected).sum(-1), mx.square(expected).sum(-1)
    return bool(
        mx.isfinite(miss).all() and (miss <= _TOLERANCE**2 * size).mean() >= _SHARE_OF_TOKENS
    )
