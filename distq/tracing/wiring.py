"""Learn how a block is wired by probing it, so that no table of architectures is needed."""

import functools
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.errors import DistqError
from distq.methods.weights import Unpacked, Weights, cast_floats, first_not_finite
from distq.settings import Recipe
from distq.sources.weights import Dtypes
from distq.tracing.call import Steer, Trace
from distq.tracing.experts import Loaded
from distq.tracing.folds import Fold, possible_folds
from distq.tracing.mixtures import Place, place_of, silenced
from distq.tracing.network import Network
from distq.tracing.streams import Stream
from distq.tracing.trees import arrays_of, close, hidden, map_arrays, noise

_AMPLIFIED = 256
_PROBE_TOKENS = 8
_LEAST_GAIN = 0.01


@dataclass(frozen=True, eq=False)
class InputSet:
    """Linears that read one array.

    gain: if the set is one linear whose output is added to the block's, the factor on it.
    routed: they are layers of experts. place: theirs in their mixture, if that could be traced.
    """

    linears: tuple[str, ...]
    fold: Fold | None
    gain: float | None
    routed: bool = False
    place: Place | None = None

    @property
    def writes_residual(self) -> bool:
        return self.gain is not None


@dataclass(frozen=True)
class Tracer:
    """Follows the source through the model with one short window, the probe, on rank 0.

    dtypes: the checkpoint's, if the probe is to check that they hold the model's activations.
    last_folds: which of its possible folds a layer of each name last had, to be tried first.
    """

    probe: Stream
    recipe: Recipe
    cluster: Cluster
    dtypes: Dtypes | None = None
    last_folds: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def probe_of(network: Network, outer: Weights, window: np.ndarray, cluster: Cluster) -> Stream:
        tokens = window[None, :_PROBE_TOKENS][: cluster.rank == 0]
        return Stream.begin(network, outer, tokens, Cluster())

    def next_block(self, weights: Loaded) -> tuple[list[InputSet], "Tracer"]:
        """The sets of the next block's layers, in forward order, and the tracer after it."""
        after, is_wanted = self.advanced(weights), self.recipe.needs_statistics
        return self.cluster.lead(
            lambda: self._sets(self.probe, weights)
        ) if is_wanted else [], after

    def advanced(self, weights: Loaded) -> "Tracer":
        """Refuses a block whose output is not finite."""
        probe = self.probe.advanced(weights)
        self.cluster.lead(lambda: _require_finite(probe, weights))
        if (dtypes := self.dtypes) and dtypes.main == "float16":
            self.cluster.lead(lambda: _require_room(self.probe.running_in(dtypes), weights))
        return replace(self, probe=probe)

    def _sets(self, probe: Stream, weights: Loaded) -> list[InputSet]:
        trace = probe.trace(weights, 0)
        sets: dict[tuple[int, bool], list[str]] = {}
        for path, x in trace.inputs.items():
            if f"{path}.weight" in weights and path not in trace.repeated:
                sets.setdefault((id(x), path in trace.routes), []).append(path)
        lone = [paths[0] for (_, routed), paths in sets.items() if len(paths) == 1 and not routed]
        writers = _residual_writers(probe, weights, trace, lone)
        found: list[InputSet] = []
        run = functools.partial(probe.trace, weights, 0)
        for (_, routed), paths in sets.items():
            folds = self.recipe.awq and not routed
            fold = self._fold(paths, probe, weights, trace) if folds else None
            place = place_of(paths, trace, run) if routed else None
            # Experts before it have already made up for what the residual lost.
            gain = None if any(one.routed for one in found) else writers.get(paths[0])
            found.append(InputSet(tuple(paths), fold, gain, routed, place))
        return found

    def _fold(
        self, linears: list[str], probe: Stream, weights: Loaded, trace: Trace
    ) -> Fold | None:
        layers = probe.network.layers
        width = layers[linears[0]].shape[-1]
        idle = (path for path in layers if f"{path}.weight" in weights and path not in trace.inputs)
        if any(layers[p].kind == "linear" and layers[p].shape[-1] == width for p in idle):
            return None  # on longer text that layer may run, and read the scaled input
        dense = {name: w for name, w in weights.items() if isinstance(w, mx.array)}
        folds = list(possible_folds(dense, trace, linears[0]))
        kind = probe.network.local_name(linears[0])
        for index in sorted(range(len(folds)), key=lambda i: i != self.last_folds.get(kind)):
            if _holds(folds[index], linears, probe, weights, dense, trace):
                self.last_folds[kind] = index
                return folds[index]
        return None


def _require_finite(probe: Stream, weights: Loaded) -> None:
    if name := first_not_finite({n: w for n, w in weights.items() if isinstance(w, mx.array)}):
        raise DistqError(f"The source's {name} is not finite. Download the model again.")
    if not mx.all(mx.isfinite(hidden(probe.states[0]))):
        raise DistqError(
            f"Block {probe.index - 1} of the source gives values that are not finite. Either its "
            "weights are damaged (download the model again), or it reads from other blocks in a "
            "way that distq cannot trace (use mlx_lm.convert)."
        )


def _require_room(probe: Stream, weights: Loaded) -> None:
    """Refuse a block that overflows float16 now, long before the score would show it."""
    state = map_arrays(lambda array: cast_floats(array, mx.float16), probe.states[0])
    trace = probe.trace(weights, 0, state=state)

    def fits(array: mx.array) -> bool:
        return bool(mx.all(mx.abs(array) < mx.finfo(array.dtype).max))

    if not fits(hidden(trace.result)):
        where = next((f" at {path}" for path, x in trace.outputs.items() if not fits(x)), "")
        raise DistqError(
            f"Block {probe.index} overflows float16{where}, as its range ends at 65,504, so the "
            "checkpoint would give nonsense. Pass --dtype bfloat16 --restart."
        )


def _residual_writers(
    probe: Stream, weights: Loaded, trace: Trace, lone: list[str]
) -> dict[str, float]:
    """The linears whose outputs are added to the block's input, each with the factor on it."""
    if trace.entry is None or trace.entry.shape != hidden(trace.result).shape:
        return {}
    # Other layers keep their outputs, so only a direct path can carry a change.
    kept = trace.outputs | silenced(trace)

    def result_with(outputs: Weights) -> mx.array:
        return hidden(probe.trace(weights, 0, Steer(outputs=kept | outputs)).result)

    result, gains = result_with({}), {}
    ends = [path for path in lone if kept[path].shape == result.shape]
    nudge = mx.abs(result).max(-1, keepdims=True) * noise(result.shape)
    for path in ends:
        nudged = result_with({path: kept[path] + nudge})
        # To five digits, so that a factor of 1 is found as 1.
        gain = float(f"{float(((nudged - result) * nudge).sum() / mx.square(nudge).sum()):.5g}")
        if abs(gain) > _LEAST_GAIN and close(nudged - result, gain * nudge):
            gains[path] = gain
    total = sum((gain * kept[path] for path, gain in gains.items()), trace.entry)
    rest = {path: mx.zeros_like(kept[path]) for path in ends if path not in gains}
    return gains if close(total, result_with(rest)) else {}


def _holds(
    fold: Fold, linears: list[str], probe: Stream, weights: Loaded, dense: Weights, trace: Trace
) -> bool:
    """Whether folding random scales leaves the consumers' and the block's outputs unchanged."""
    scales = mx.exp(noise((int(fold.channels.max()) + 1,)))[mx.array(fold.channels)]
    scales /= _AMPLIFIED  # so that a clamp in between shows, though the probe never reaches it
    scaled = {f"{path}.weight": dense[f"{path}.weight"] * scales for path in linears}
    changed = {**weights, **fold.apply(Unpacked({}, dense | scaled), scales).plain}
    arriving = probe.trace(changed, 0, Steer(until=linears[0])).inputs[linears[0]]
    if not close(arriving * scales, trace.inputs[linears[0]]):
        return False
    folded = probe.trace(changed, 0)
    others = [path for path in trace.outputs if path != fold.producer]
    return (
        folded.outputs.keys() == trace.outputs.keys()
        and all(close(folded.outputs[path], trace.outputs[path]) for path in others)
        and all(map(close, arrays_of(folded.result), arrays_of(trace.result)))
    )
