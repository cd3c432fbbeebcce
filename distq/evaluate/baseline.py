"""What `mlx_lm.convert` would write, rounded as a job reads the source and scored beside it."""

import functools
import math
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from distq.evaluate.quality import Quality
from distq.methods.affine import LEAVES, layer_bytes, rows_of
from distq.methods.weights import Weights, in_groups
from distq.settings import Precision
from distq.settings.quantize import DEFAULT_GROUP_SIZE
from distq.tracing.experts import Experts
from distq.tracing.model import StoredBlock
from distq.tracing.network import Network
from distq.tracing.streams import Stream
from distq.tracing.tables import thinned

_WEIGHTS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Baseline:
    """bits: as given to `mlx_lm.convert -q --q-bits`. The KL is on the job's held-out text."""

    bits: int
    size_bytes: int
    bits_per_weight: float
    kl: float
    top1_agreement: float
    verdict: str


@dataclass(frozen=True)
class Plain:
    """A stream through the plainly rounded model. layers: by path, those that are quantized."""

    bits: int
    layers: dict[str, Precision]
    stream: Stream

    @staticmethod
    def begin(bits: int, stream: Stream, windows: np.ndarray) -> "Plain":
        """stream: the source's, with its whole tables. windows: those that it holds."""
        network, layers = stream.network, _precisions(stream.network, bits)
        outer = thinned(_packed(stream.outer, layers, network), network, windows)
        return Plain(bits, layers, stream.with_outer(outer))

    def with_tables(self, outer: Weights) -> Stream:
        """The stream, ready for its head. outer: the source's."""
        return self.stream.with_outer(_packed(outer, self.layers, self.stream.network))

    def advanced(self, block: StoredBlock) -> "Plain":
        network = block.network
        loaded = network.load(_packed(block.arrays, self.layers, network))
        for name, stack in block.experts.items():
            precision = self.layers.get(name.removesuffix(".weight"))
            read = functools.partial(_rounded_run, stack, precision) if precision else stack.read
            loaded[name] = network.ready(replace(stack, read=read))
        return replace(self, stream=self.stream.advanced(loaded))

    def scored(self, quality: Quality, dtype: str, carried_bytes: int) -> Baseline:
        network = self.stream.network
        size = sum(
            layer_bytes(math.prod(shape), self.layers.get(name.removesuffix(".weight")), dtype)
            for name, shape in network.shapes.items()
        )
        figures = quality.kl, quality.top1_agreement, quality.verdict
        return Baseline(self.bits, size + carried_bytes, 8 * size / network.weight_count, *figures)


def _precisions(network: Network, bits: int) -> dict[str, Precision]:
    """Every layer that groups of 64 fit, unless mlx-lm's model asks otherwise."""
    predicate, found = getattr(network.model, "quant_predicate", None), {}
    for path, layer in network.layers.items():
        wish = predicate(path, network.modules[path]) if predicate else True
        if wish and layer.shape[-1] % DEFAULT_GROUP_SIZE == 0:
            own = wish if isinstance(wish, dict) and wish.get("mode", "affine") == "affine" else {}
            found[path] = Precision(
                own.get("bits", bits), own.get("group_size", DEFAULT_GROUP_SIZE)
            )
    return found


def _packed(stored: Weights, layers: dict[str, Precision], network: Network) -> Weights:
    packed, floats = dict(stored), network.expand(stored, in_float32=False)
    for path, precision in layers.items():
        if (weight := floats.get(f"{path}.weight")) is not None:
            runs = []
            for run in in_groups(
                len(weight), max(1, _WEIGHTS_AT_ONCE * len(weight) // weight.size)
            ):
                runs.append(_quantized(weight[run.start : run.stop], path, precision))
                mx.eval(runs[-1])
            packed |= {name: mx.concatenate([run[name] for run in runs]) for name in runs[0]}
    return packed


def _quantized(weight: mx.array, path: str, precision: Precision) -> Weights:
    arrays = mx.quantize(weight, precision.group_size, precision.bits)
    return {f"{path}.{leaf}": array for leaf, array in zip(LEAVES, arrays, strict=True)}


def _rounded_run(stack: Experts, precision: Precision, run: range, in_float32: bool) -> mx.array:
    packed = _quantized(stack.read(run, False), "", precision)
    return rows_of(packed, "", stack.shape[-1], None, in_float32)
