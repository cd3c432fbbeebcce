"""Take a part's layers through the gradient-free stages, one input at a time."""

import functools
from collections.abc import Callable, Iterator

import mlx.core as mx

from distq.methods import statistics
from distq.methods.draft import Draft, Weights
from distq.methods.grid import Rounded
from distq.methods.rounding import Absorber, Linear
from distq.methods.statistics import Observation
from distq.models.anatomy import InputSet
from distq.models.experts import Loaded
from distq.stages.context import Context

# (set, the weights so far, windows) -> what that set sees and should give, on this rank
Watch = Callable[[InputSet, Callable[[], Loaded], range], Iterator[Observation]]


class Calibration:
    """Sets are rounded in forward order, so that each sees the errors of those before it.

    source: makes the part's float32 weights anew, so that none is held between its uses.
    sensitivity: by path, the output Grams of the linears that have one.
    """

    def __init__(
        self, context: Context, source: Callable[[], Weights], sensitivity: Weights
    ) -> None:
        self._context, self._source, self._sensitivity = context, source, sensitivity
        self._rounded: dict[str, Rounded] = {}
        self._scales: dict[InputSet, mx.array] = {}

    def weights(self) -> Weights:
        """The weights so far, as they will be stored."""
        return self.finish().through(self._context.dtype).expand()

    def has_scaled(self, one: InputSet) -> bool:
        return one in self._scales

    def round_set(self, one: InputSet, watch: Watch, frozen: Loaded) -> None:
        """frozen: the part's other weights."""
        context = self._context
        precisions = context.plan.precisions
        paths = [path for path in one.linears if path in precisions]
        if not paths:
            return
        seen = functools.partial(watch, one, lambda: {**frozen, **self.weights()})
        inputs = context.network.layers[paths[0]].shape[1]
        with context.timed("statistics"):
            train = statistics.collect(seen(context.train), inputs, context.cluster)
        source = self._source()
        linears = [
            Linear(source[f"{p}.weight"], precisions[p], self._sensitivity.get(p)) for p in paths
        ]
        absorber = None
        if one.fold and all(f"{p}.weight" in source for p in (one.fold.producer, *one.linears)):
            realise = functools.partial(one.fold.realise, source, context.dtype)
            producer = self._rounded.get(one.fold.producer)
            grid = producer.grid if producer else None
            absorber = Absorber(mx.array(one.fold.channels), realise, grid)
        with context.falling_back(paths[0]), context.timed("rounding"):
            rounder = context.rounder(paths[0])
            results, scales = rounder.round_linears(
                linears, train, seen(context.held_out), absorber
            )
            self._rounded |= zip(paths, results, strict=True)
            if mx.any(scales != 1):
                self._scales[one] = scales

    def finish(self) -> Draft:
        """A layer that could not be rounded is still plain."""
        plain = self._source()
        for one, scales in self._scales.items():
            plain |= {f"{path}.weight": plain[f"{path}.weight"] * scales for path in one.linears}
        for path in self._rounded:
            del plain[f"{path}.weight"]
        draft = Draft(dict(self._rounded), plain)
        for one, scales in self._scales.items():
            assert one.fold is not None
            draft = one.fold.apply(draft, scales)
        return draft
