"""Measure what one window takes in each kind of block, instead of a formula for each design.

Zeros stand in for the weights, so this needs no download. Windows double in length for as long as
the next one should fit, and the rest of the way is extrapolated.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from distq.backend import device
from distq.cluster import Cluster
from distq.errors import DistqError, first_line
from distq.tracing.backward import floats_of, pull_through
from distq.tracing.call import Steer
from distq.tracing.experts import Experts, Loaded
from distq.tracing.network import Network, Splits
from distq.tracing.streams import Stream
from distq.tracing.trees import arrays_of, map_arrays

_SHORTEST = 64
_NOISE, _SMALLEST_PIECE = 2**24, 2**18
_TRACED = 11  # a prime, so that no other axis is taken for the tokens'


@dataclass(frozen=True)
class Peaks:
    """Bytes beside the weights, with the work cut into its smallest pieces."""

    forward: int
    backward: int


def measure(network: Network, length: int, gradients: bool) -> Peaks:
    peaks = _by_doubling(network, length, gradients)
    device.give_back_memory()  # or the next plan would count what the trials have left behind
    return peaks


def _by_doubling(network: Network, length: int, gradients: bool) -> Peaks:
    lengths = [n for n in (length >> halved for halved in range(32)) if n >= min(_SHORTEST, length)]
    found: list[np.ndarray] = []
    kinds = dict(_kinds(network, length)).values()
    while lengths:
        n = lengths.pop()
        piece = _SMALLEST_PIECE * n**2 // length**2
        found.append(np.max([_peaks(_at(n, one), gradients, piece) for one in kinds], axis=0))
        ahead = _extrapolated(found, len(lengths))
        is_ample = found[-1].max() * 4 ** len(lengths) < device.room() // 4
        if len(found) > 1 and (is_ample or _extrapolated(found, 1).max() > 0.8 * device.room()):
            return Peaks(*map(int, ahead))
    return Peaks(*map(int, found[-1]))


def _extrapolated(found: list[np.ndarray], doublings: int) -> np.ndarray:
    """Extend peaks to a longer window, by fitting a · length + b · length² to the last two."""
    last = found[-1]
    square = np.clip(2 * last - 4 * found[-2], 0, last) if len(found) > 1 else 0
    return np.asarray((last - square) * 2.0**doublings + square * 4.0**doublings)


def _kinds(network: Network, length: int) -> Iterator[tuple[str, Stream]]:
    """Each block's kind at this length, and a short window before it. Nothing is evaluated."""
    outer = {n: _lazy(shape) for n, shape in network.shapes.items() if network.part_of(n) is None}
    stream = Stream.begin(network, outer, np.zeros((1, _TRACED), np.int32), Cluster())
    for index in range(network.depth):
        weights = {name: _lazy(shape) for name, shape in _shapes(network, index).items()}
        trace = stream.trace(weights, 0)
        # Only to the first layer, since a recurrence's graph alone may fill the memory.
        given = (
            _at(length, stream).trace(weights, 0, Steer(until=next(iter(trace.inputs), None))).given
        )
        yield repr([given, [weight.shape for weight in weights.values()]]), stream
        stream = replace(
            stream, states={0: map_arrays(mx.zeros_like, trace.result)}, index=index + 1
        )


def _at(length: int, stream: Stream) -> Stream:
    def stretched(array: mx.array) -> mx.array:
        return mx.zeros([length if size == _TRACED else size for size in array.shape], array.dtype)

    tokens, state = mx.zeros(length, mx.int32), map_arrays(stretched, stream.states[0])
    return replace(stream, tokens={0: tokens}, states={0: state}, length=length)


def _peaks(stream: Stream, gradients: bool, piece: int) -> tuple[int, int]:
    network = stream.network
    weights: Loaded = {
        name: Experts(shape, network.experts_in_a_run, functools.partial(_experts, shape))
        if network.holds_experts(name)
        else mx.zeros(shape)
        for name, shape in _shapes(network, stream.index).items()
    }
    mx.eval(arrays_of(weights), arrays_of(stream.states[0]))
    network.splits, before = Splits(piece_bytes=piece), mx.get_active_memory()
    queued = mx.set_memory_limit(1)  # MLX allocates ahead only where there is room, so not here
    try:
        device.restart_peak()
        resident = device.resident_bytes() - mx.get_cache_memory() - before
        trace = stream.trace(weights, 0)
        # The graph of a loop over tokens is large, and MLX does not count it.
        graph = device.resident_bytes() - mx.get_cache_memory() - mx.get_active_memory() - resident
        graph = graph if graph > _NOISE else 0
        mx.eval(arrays_of(trace.result))
        forward, pulls = mx.get_peak_memory() - before + graph, floats_of(trace.result)
        if gradients:
            linears = [path for path in trace.outputs if path not in trace.repeated]
            try:
                pull_through(stream, weights, (0,), pulls, of_outputs=linears, seen=trace)
            except ValueError as error:
                raise DistqError(
                    f"Block {stream.index} has no gradient on this device: {first_line(error)}. "
                    "Choose --preset fast, without a size target or the stages of other presets."
                ) from error
        return forward, (mx.get_peak_memory() - before + 3 * graph) * gradients
    finally:
        network.splits = Splits()
        mx.set_memory_limit(queued)


def _shapes(network: Network, index: int) -> dict[str, tuple[int, ...]]:
    return {name: s for name, s in network.shapes.items() if network.part_of(name) == index}


def _lazy(shape: tuple[int, ...]) -> mx.array:
    return mx.broadcast_to(mx.array(0.0), shape)


def _experts(shape: tuple[int, ...], run: range, _in_float32: bool) -> mx.array:
    return mx.zeros((len(run), *shape[1:]))
