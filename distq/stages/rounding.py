"""Rounding and packing as every stage calls them: by the part's plan, and never silently."""

import contextlib
import math
from collections.abc import Iterator

import mlx.core as mx

from distq.backend.device import dtype_name
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Listener, Notice, ignore
from distq.methods import affine
from distq.methods.rounding import Rounder
from distq.methods.weights import Unpacked, Weights, cast_floats, is_float, to_float32
from distq.plan.planning import PartPlan
from distq.tracing.network import Network


def rounder_for(path: str, plan: PartPlan, cluster: Cluster, report: Listener) -> Rounder:
    return Rounder(plan.recipe, plan.dtype, cluster, lambda why: report(Notice(f"{path}: {why}.")))


@contextlib.contextmanager
def falling_back(path: str, report: Listener) -> Iterator[None]:
    """A layer left plain is later rounded without statistics. All ranks fail here alike."""
    try:
        yield
    except FloatingPointError as error:
        report(Notice(f"{path}: {error}, so it is rounded without them."))


def round_the_rest(unpacked: Unpacked, plan: PartPlan, cluster: Cluster) -> Unpacked:
    """Round, without statistics, those of the plan's layers that are still plain."""
    rounded, plain = dict(unpacked.rounded), dict(unpacked.plain)
    for path, precision in plan.layers.items():
        if f"{path}.weight" in plain:
            weight = plain.pop(f"{path}.weight").flatten(0, -2)
            rounded[path] = rounder_for(path, plan, cluster, ignore).round_blind(weight, precision)
    return Unpacked(rounded, plain).through(plan.dtype)


def unpack(stored: Weights, network: Network) -> Unpacked:
    """The weights that `pack` would turn back into these arrays. Lazy."""
    rounded, plain = {}, {name: to_float32(array) for name, array in stored.items()}
    for path, precision in network.precisions_in(stored).items():
        leaves = {
            k: plain.pop(f"{path}.{k}").flatten(0, -2) for k in affine.leaves_of(stored, path)
        }
        rounded[path] = affine.unpack_layer(leaves, precision)
    return Unpacked(rounded, plain)


def pack(unpacked: Unpacked, plan: PartPlan) -> Weights:
    """The arrays that MLX's loaders read."""
    shapes, dtype = plan.shapes, plan.dtype  # stacks are unpacked as matrices
    stored = {name: cast_floats(array, dtype) for name, array in unpacked.plain.items()}
    for path, rounded in unpacked.rounded.items():
        whole = shapes.get(f"{path}.weight", ())
        rows = (whole if math.prod(whole) == rounded.codes.size else rounded.codes.shape)[:-1]
        for leaf, array in affine.pack_layer(rounded, dtype).items():
            stored[f"{path}.{leaf}"] = array.reshape(*rows, -1)
    for name, array in stored.items():
        # By its extremes, since a mask of a whole table would take as much memory again.
        if is_float(array) and array.size and not mx.isfinite(array.max() * 0 + array.min() * 0):
            raise DistqError(
                f"{name} is not finite as {dtype_name(dtype)}. If the source's weights "
                "are finite, they are too large for that type: pass --dtype bfloat16."
            )
    return stored
