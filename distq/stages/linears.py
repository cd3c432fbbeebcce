"""Take a block's linears through the methods that need no gradients, one shared input at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import mlx.core as mx

from distq.methods import awq
from distq.methods.cholesky import Factors
from distq.methods.floats import lift, wanted_scales
from distq.methods.grid import Rounded
from distq.methods.hessians import Observation, Statistics
from distq.methods.rounding import Linear, spans
from distq.methods.weights import Unpacked, Weights
from distq.run.timing import timed
from distq.stages import rows, sums_over_ranks
from distq.stages.context import Context
from distq.stages.observer import BlockObserver
from distq.tracing.experts import Loaded
from distq.tracing.folds import Fold
from distq.tracing.wiring import InputSet


@dataclass(frozen=True)
class Calibration:
    """A block whose sets are being rounded, in forward order, so that each sees earlier errors.

    source: makes the block's float32 weights anew, so that none is held between its uses.
    fishers: by path. scales: AWQ's. aims: float weights to be rounded in place of the source's.
    statistics: of the sets whose inputs are final, and whose aims are already corrected.
    """

    source: Callable[[], Weights]
    fishers: Weights
    observer: BlockObserver
    context: Context
    rounded: dict[str, Rounded] = field(default_factory=dict)
    scales: dict[InputSet, mx.array] = field(default_factory=dict)
    aims: Weights = field(default_factory=dict)
    statistics: dict[InputSet, Statistics | None] = field(default_factory=dict)

    def unpacked(self) -> Unpacked:
        """With AWQ's scales folded in. A layer that is not rounded yet is plain."""
        plain = self.source() | self.aims
        for one, scales in self.scales.items():
            plain |= {f"{path}.weight": plain[f"{path}.weight"] * scales for path in one.linears}
        for path in self.rounded:
            del plain[f"{path}.weight"]
        unpacked = Unpacked(dict(self.rounded), plain)
        for one, scales in self.scales.items():
            assert one.fold is not None
            unpacked = one.fold.apply(unpacked, scales)
        return unpacked

    def weights(self) -> Weights:
        """The weights so far, as they will be stored."""
        return self.context.runnable(self.unpacked().through(self.context.dtype).expand())

    def with_corrected(self, one: InputSet, frozen: Loaded, is_final: bool) -> "Calibration":
        """Give a set its asymmetric calibration, and leave it float. is_final: its inputs are."""
        context, linears, aims = self.context, self._linears(one), {}
        train = self._statistics(one, frozen, is_final)
        with context.falling_back(one.linears[0]), timed("rounding"):
            factors = context.factorised(one.linears[0], train.hessian if train else None)
            held_out = self._seen(one, frozen, is_final, context.plan.held_out)
            mine = rows.corrected(list(linears.values()), train, factors, held_out, context)
            whole = context.cluster.gather_rows({"aims": mine})["aims"]
            places = zip(linears, spans([x.weight for x in linears.values()]), strict=True)
            aims = {f"{path}.weight": whole[span] for path, span in places}
        statistics = self.statistics | ({one: train} if is_final else {})
        return replace(self, aims=self.aims | aims, statistics=statistics)

    def with_rounded(self, one: InputSet, frozen: Loaded) -> "Calibration":
        """frozen: the block's weights that are not the calibration's."""
        context, by_path = self.context, self._linears(one)
        if not by_path:
            return self
        linears, path, is_corrected = list(by_path.values()), min(by_path), one in self.statistics
        train = self.statistics[one] if is_corrected else self._statistics(one, frozen, True)
        after = replace(self, statistics={})
        with context.falling_back(path), timed("rounding"):
            factors, aims = context.factorised(path, train.hessian if train else None), None
            if context.recipe.correction and not is_corrected:
                held_out = self._seen(one, frozen, True, context.plan.held_out)
                aims = rows.corrected(linears, train, factors, held_out, context)
            share = rows.share_of(linears, context, aims)
            del aims  # the share has all that is needed of them
            if (scales := self._awq_scales(one, linears, factors)) is not None:
                scaled = factors.hessian / scales / scales[:, None] if factors else None
                factors = context.factorised(path, scaled)
                share = {i: replace(x, weight=x.weight * scales) for i, x in share.items()}
                after = replace(after, scales=self.scales | {one: scales})
                self.observer.forget_input(one)
            rounded = zip(by_path, rows.calibrated(share, linears, factors, context), strict=True)
            after = replace(after, rounded=self.rounded | dict(rounded))
        return after

    def _linears(self, one: InputSet) -> dict[str, Linear]:
        floats, layers = self.source() | self.aims, self.context.layers
        paths = [path for path in one.linears if path in layers and f"{path}.weight" in floats]
        return {p: Linear(floats[f"{p}.weight"], layers[p], self.fishers.get(p)) for p in paths}

    def _seen(
        self, one: InputSet, frozen: Loaded, is_final: bool, windows: range
    ) -> Iterator[Observation]:
        return self.observer.watch(one, lambda: {**frozen, **self.weights()}, is_final, windows)

    @timed("statistics")
    def _statistics(self, one: InputSet, frozen: Loaded, is_final: bool) -> Statistics | None:
        context, linears = self.context, list(self._linears(one).values())
        seen = self._seen(one, frozen, is_final, context.plan.train)
        inputs = linears[0].weight.shape[1]
        return sums_over_ranks.statistics(
            seen, inputs, context.cluster, rows.owners(linears, context)
        )

    def _awq_scales(
        self, one: InputSet, linears: list[Linear], factors: Factors | None
    ) -> mx.array | None:
        """(inputs,). None if they would all be 1, or if the layer before cannot absorb them."""
        context, fold, floats = self.context, one.fold, self.source() | self.aims
        if fold is None or any(f"{p}.weight" not in floats for p in (fold.producer, *one.linears)):
            return None
        if f"{fold.producer}.bias" in context.plan.precisions.precise:
            return None
        producer = self.rounded.get(fold.producer)
        scales = mx.ones(len(fold.channels))
        # A small float's scales are too coarse to absorb any but a power of two.
        if producer is None or producer.grid.is_affine:
            scales = self._searched(fold, linears, factors, producer)
        if {linear.precision.mode for linear in linears} == {"nvfp4"}:
            wanted = [wanted_scales(x.weight * scales, x.precision.group_size) for x in linears]
            is_nvfp4 = producer is not None and producer.grid.mode == "nvfp4"
            # Smaller inputs would lose digits in float16, or in a norm that adds 1 to its weight.
            most = 16 if fold.offset or context.dtype == mx.float16 else 256
            scales *= lift(wanted, producer.grid.scales if producer and is_nvfp4 else None, most)
        scales = fold.realise(floats, context.dtype, scales) if mx.any(scales != 1) else scales
        return scales if mx.any(scales != 1) else None

    def _searched(
        self, fold: Fold, linears: list[Linear], factors: Factors | None, producer: Rounded | None
    ) -> mx.array:
        context, rounder = self.context, self.context.rounder
        importance = context.cluster.lead_arrays(
            lambda: {"": rounder.importance(factors)} if factors else {}
        )
        return awq.search_scales(
            [(linear.weight, linear.precision) for linear in linears],
            importance[""],
            mx.array(fold.channels),
            rounder.grid,
            awq.MARGIN_WITH_GPTQ * context.recipe.compensation,
            context.cluster.spread,
            producer is not None and awq.needs_powers_of_two(producer.grid, context.dtype),
        )
