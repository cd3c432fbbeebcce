"""See a mixture of experts token by token: who was chosen, and how much each choice counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx

from distq.tracing.call import Mixed, Steer, Trace
from distq.tracing.trees import close, hidden

_LOUD = 2.0**40  # drowns all else that a block adds up


@dataclass(frozen=True)
class Place:
    """Where some layers of experts stand in their mixture.

    first: they read its input. gated: its outputs are added to the block's, each times a gate.
    last: they give those outputs, and nothing else that is routed follows.
    """

    mixture: str
    first: bool
    gated: bool
    last: bool


def slots_by_expert(mixed: Mixed) -> mx.array:
    """For each row that is sorted by expert, its place among the flattened choices."""
    return mx.argsort(mixed.choices.reshape(-1))


def gates_of(path: str, mixed: Mixed, run: Callable[[Steer], Trace], steer: Steer) -> mx.array:
    """Each choice's gate, (tokens, choices), found by having each write to one channel alone."""
    count, width = mixed.choices.shape[-1], mixed.inputs.shape[-1]
    alone = _LOUD * mx.eye(count, width, dtype=mixed.inputs.dtype)
    sounds = mx.broadcast_to(alone, (*mixed.choices.shape, width))
    heard = hidden(run(replace(steer, outputs={**steer.outputs, path: sounds})).result)
    return heard.reshape(-1, heard.shape[-1])[:, :count].astype(mx.float32) / _LOUD


def silenced(trace: Trace) -> dict[str, mx.array]:
    """Outputs to steer a block with, so that its mixtures add nothing."""
    given = {path: mixed.outputs for path, mixed in trace.mixtures.items()}
    return {path: mx.zeros_like(outputs) for path, outputs in given.items() if outputs is not None}


def place_of(layers: list[str], trace: Trace, run: Callable[[Steer], Trace]) -> Place | None:
    """Find where layers stand in their mixture. None if their rows cannot be matched to tokens."""
    path, lead = layers[0].rpartition(".")[0], layers[0]
    if (mixed := trace.mixtures.get(path)) is None:
        return None
    order, count = slots_by_expert(mixed), mixed.choices.shape[-1]
    if trace.routes[lead].size != order.size:
        return None

    def is_sorted(found: mx.array, given: mx.array | None, places: mx.array) -> bool:
        rows = trace.by_expert(lead, found)
        return given is not None and close(rows, given.reshape(-1, given.shape[-1])[places])

    first = is_sorted(trace.inputs[lead], mixed.inputs, order // count)
    gives = len(layers) == 1 and is_sorted(trace.outputs[lead], mixed.outputs, order)
    if not (first or gives):
        return None
    gated = _is_gated(path, mixed, trace, run)
    return Place(path, first, gated, gives and gated and lead == list(trace.routes)[-1])


def _is_gated(path: str, mixed: Mixed, trace: Trace, run: Callable[[Steer], Trace]) -> bool:
    result, (*_, count) = hidden(trace.result), mixed.choices.shape
    width = result.shape[-1]
    if mixed.outputs is None or mixed.outputs.size != count * result.size or count > width:
        return False
    if {mixed.outputs.shape[-1], mixed.inputs.shape[-1]} != {width}:
        return False
    loud = mixed.outputs * _LOUD
    heard = hidden(run(Steer(outputs={path: loud})).result).reshape(-1, width) / _LOUD
    gates = gates_of(path, mixed, run, Steer())[..., None]
    return close(heard, (gates * mixed.outputs.reshape(-1, count, width)).sum(1))
