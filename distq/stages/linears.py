"""Take a block's linears through the gradient-free stages, one input at a time."""

import functools
from collections.abc import Callable

import mlx.core as mx

from distq.cluster import Cluster
from distq.events import Listener
from distq.methods import statistics
from distq.methods.grid import Rounded
from distq.methods.owners import Deal, Linear
from distq.methods.rounding import Absorber
from distq.methods.weights import Unpacked, Weights
from distq.plan.planning import PartPlan
from distq.run.timing import timed
from distq.stages.observer import BlockObserver
from distq.stages.rounding import falling_back, rounder_for
from distq.tracing.anatomy import InputSet
from distq.tracing.experts import Loaded


class Calibration:
    """Sets are rounded in forward order, so that each sees the errors of those before it.

    source: makes the part's float32 weights anew, so that none is held between its uses.
    sensitivity: by path, the output Grams of the linears that have one.
    """

    def __init__(
        self,
        source: Callable[[], Weights],
        sensitivity: Weights,
        plan: PartPlan,
        cluster: Cluster,
        report: Listener,
    ) -> None:
        self._source, self._sensitivity = source, sensitivity
        self._plan, self._cluster, self._report = plan, cluster, report
        self._rounded: dict[str, Rounded] = {}
        self._scales: dict[InputSet, mx.array] = {}

    def weights(self) -> Weights:
        """The weights so far, as they will be stored."""
        return self.finish().through(self._plan.dtype).expand()

    def round_set(self, one: InputSet, observer: BlockObserver, frozen: Loaded) -> None:
        """frozen: the part's other weights."""
        plan, precisions = self._plan, self._plan.layers
        paths = [path for path in one.linears if path in precisions]
        if not paths:
            return
        seen = functools.partial(observer.watch, one, lambda: {**frozen, **self.weights()})
        inputs = plan.shapes[f"{paths[0]}.weight"][1]
        source = self._source()
        linears = [
            Linear(source[f"{p}.weight"], precisions[p], self._sensitivity.get(p)) for p in paths
        ]
        owners = Deal.of(linears, self._cluster.shares).owners
        with timed("statistics"):
            train = statistics.collect(seen(plan.train), inputs, self._cluster, owners)
        absorber = None
        if (
            one.fold
            and _can_absorb(one.fold.producer, plan)
            and all(f"{p}.weight" in source for p in (one.fold.producer, *one.linears))
        ):
            realise = functools.partial(one.fold.realise, source, plan.dtype)
            producer = self._rounded.get(one.fold.producer)
            grid = producer.grid if producer else None
            absorber = Absorber(mx.array(one.fold.channels), realise, grid)
        with falling_back(paths[0], self._report), timed("rounding"):
            rounder = rounder_for(paths[0], plan, self._cluster, self._report)
            results, scales = rounder.round_linears(linears, train, seen(plan.held_out), absorber)
            self._rounded |= zip(paths, results, strict=True)
            if mx.any(scales != 1):
                self._scales[one] = scales
                observer.forget_input(one)

    def finish(self) -> Unpacked:
        """A layer that could not be rounded is still plain."""
        plain = self._source()
        for one, scales in self._scales.items():
            plain |= {f"{path}.weight": plain[f"{path}.weight"] * scales for path in one.linears}
        for path in self._rounded:
            del plain[f"{path}.weight"]
        unpacked = Unpacked(dict(self._rounded), plain)
        for one, scales in self._scales.items():
            assert one.fold is not None
            unpacked = one.fold.apply(unpacked, scales)
        return unpacked


def _can_absorb(producer: str, plan: PartPlan) -> bool:
    """The scales of small floats are too coarse for that."""
    return producer not in plan.layers or plan.layers[producer].mode == "affine"
