"""Take a block's linears through the gradient-free stages, one input at a time."""

import functools
from collections.abc import Callable, Iterator

import mlx.core as mx

from distq.cluster import Cluster
from distq.events import Listener
from distq.methods import statistics
from distq.methods.grid import Rounded
from distq.methods.owners import Deal, Linear
from distq.methods.rounding import Absorber
from distq.methods.statistics import Observation, Statistics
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
    aims: by name, float weights that stand in for the source's.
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
        self._statistics: dict[InputSet, Statistics | None] = {}
        self.aims: Weights = {}

    def weights(self) -> Weights:
        """The weights so far, as they will be stored."""
        return self.finish().through(self._plan.dtype).expand()

    def aim_set(self, one: InputSet, observer: BlockObserver, frozen: Loaded, keeps: bool) -> None:
        """Correct a set, and leave it float. keeps: its inputs are final, and so its statistics."""
        linears, train, seen = self._observed(one, observer, frozen, keeps)
        self._statistics |= {one: train} if keeps else {}
        with falling_back(one.linears[0], self._report), timed("rounding"):
            rounder = rounder_for(one.linears[0], self._plan, self._cluster, self._report)
            aims = rounder.aims(list(linears.values()), train, seen(self._plan.held_out))
            self.aims |= {f"{path}.weight": aim for path, aim in zip(linears, aims, strict=True)}

    def _observed(
        self, one: InputSet, observer: BlockObserver, frozen: Loaded, remembers: bool
    ) -> tuple[dict[str, Linear], Statistics | None, Callable[[range], Iterator[Observation]]]:
        plan, source = self._plan, self._floats()
        seen = functools.partial(
            observer.watch, one, lambda: {**frozen, **self.weights()}, remembers
        )
        linears = {
            path: Linear(source[f"{path}.weight"], plan.layers[path], self._sensitivity.get(path))
            for path in one.linears
            if path in plan.layers
        }
        if one in self._statistics:
            return linears, self._statistics[one], seen
        owners = Deal.of(list(linears.values()), self._cluster.shares).owners
        inputs = plan.shapes[f"{one.linears[0]}.weight"][1]
        with timed("statistics"):
            return (
                linears,
                statistics.collect(seen(plan.train), inputs, self._cluster, owners),
                seen,
            )

    def _floats(self) -> Weights:
        return self._source() | self.aims

    def round_set(self, one: InputSet, observer: BlockObserver, frozen: Loaded) -> None:
        """frozen: the part's other weights."""
        plan, source = self._plan, self._floats()
        if not (paths := [path for path in one.linears if path in plan.layers]):
            return
        linears, train, seen = self._observed(one, observer, frozen, True)
        # A set that was aimed at these very inputs has had its correction.
        held_out = None if one in self._statistics else seen(plan.held_out)
        self._statistics.pop(one, None)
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
            results, scales = rounder.round_linears(
                list(linears.values()), train, held_out, absorber
            )
            self._rounded |= zip(paths, results, strict=True)
            if mx.any(scales != 1):
                self._scales[one] = scales
                observer.forget_input(one)

    def finish(self) -> Unpacked:
        """A layer that could not be rounded is still plain."""
        plain = self._floats()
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
    """The scales of small floats are too coarse for that, and a float32 bias is never changed."""
    is_affine = producer not in plan.layers or plan.layers[producer].mode == "affine"
    return is_affine and f"{producer}.bias" not in plan.precise
