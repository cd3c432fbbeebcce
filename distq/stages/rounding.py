"""Rounding as every stage calls it: with the part's plan, and with a notice where it falls back."""

import contextlib
from collections.abc import Iterator

from distq.checkpoint import packing
from distq.cluster import Cluster
from distq.events import Listener, Notice, ignore
from distq.methods.rounding import Rounder
from distq.methods.weights import Unpacked, Weights
from distq.plan.planning import PartPlan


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


def pack(unpacked: Unpacked, plan: PartPlan) -> Weights:
    return packing.pack(unpacked, plan.shapes, plan.dtype)
