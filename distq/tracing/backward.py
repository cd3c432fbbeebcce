"""Carry gradients back through a model one part at a time, so that depth costs no memory."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from distq.methods.weights import Weights, is_float
from distq.tracing.call import Steer, Trace, lookup_of
from distq.tracing.experts import Loaded
from distq.tracing.streams import Batch, Stream
from distq.tracing.trees import arrays_of, map_arrays


@dataclass(frozen=True)
class Gradients:
    """Gradients for one batch. state: of each float array that entered the part.

    inputs: what the layers in `outputs` were given, which spares a forward pass to find them.
    """

    state: list[mx.array]
    weights: Weights
    outputs: Weights
    lookups: Weights
    inputs: Weights


def pull_through(
    stream: Stream,
    weights: Loaded,
    batch: Batch,
    pulls: list[mx.array],
    *,
    of_weights: Weights | None = None,
    of_outputs: Collection[str] = (),
    of_lookups: Collection[str] = (),
    seen: Trace | None = None,
    positions: slice | None = None,
) -> Gradients:
    """From the gradients of what a part returns, those of its input and of what is named.

    The part's forward pass runs again, as far as the gradients need it.
    seen: a trace, for the shapes of outputs and lookups. positions: those of the logits pulled.
    """
    state = stream.state(batch)
    seen = seen or Trace()

    def pulled(
        primals: tuple[list[mx.array], Weights, Weights, Weights],
    ) -> tuple[mx.array, Weights]:
        entering, tuned = iter(primals[0]), primals[1]
        nudges = primals[2] | {lookup_of(path): nudge for path, nudge in primals[3].items()}
        traced_state = map_arrays(lambda a: next(entering) if is_float(a) else a, state)
        steer = Steer(nudges=nudges, positions=positions)
        trace = stream.trace({**weights, **tuned}, batch, steer, traced_state)
        products = zip(floats_of(trace.result), pulls, strict=True)
        total = mx.stack([(result * pull).sum() for result, pull in products]).sum()
        return total, {path: trace.inputs[path] for path in of_outputs}

    primals = (
        floats_of(state),
        of_weights or {},
        {path: mx.zeros_like(seen.outputs[path]) for path in of_outputs},
        {path: mx.zeros_like(seen.lookups[path]) for path in of_lookups},
    )
    if not any(primals):
        return Gradients([], {}, {}, {}, {})
    with stream.network.differentiable():
        (total, inputs), gradients = mx.value_and_grad(pulled)(primals)
    del total  # its graph would keep every activation
    found: list[Any] = [*gradients, inputs]
    mx.eval(found)
    return Gradients(*found)


def floats_of(state: object) -> list[mx.array]:
    return [array for array in arrays_of(state) if is_float(array)]
