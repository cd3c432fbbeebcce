"""What every stage is given for one part of one checkpoint, and how that part is stored."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx

from distq.backend import device
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Listener, Notice
from distq.methods import affine
from distq.methods.cholesky import Factors, factorise
from distq.methods.rounding import Rounder
from distq.methods.weights import Unpacked, Weights, cast_floats, first_not_finite
from distq.plan.planning import Plan
from distq.run.output import Output
from distq.settings import Precision, Recipe
from distq.tracing.network import Network, Part


@dataclass(frozen=True)
class Context:
    """layers: by path, those of the part that are to be quantized. cluster: who works on it."""

    plan: Plan
    recipe: Recipe
    layers: dict[str, Precision]
    network: Network
    cluster: Cluster
    report: Listener

    @staticmethod
    def of(output: Output, part: Part, network: Network, cluster: Cluster) -> "Context":
        plan = output.plan
        layers = {p: one for p, one in plan.precisions.layers.items() if network.part_of(p) == part}
        return Context(plan, plan.recipe, layers, network, cluster, output.report)

    @property
    def dtype(self) -> mx.Dtype:
        return device.dtype_named(self.plan.precisions.dtype)

    @property
    def rounder(self) -> Rounder:
        return Rounder(self.recipe, self.dtype)

    @property
    def grid_finder(self) -> Rounder:
        return Rounder(self.recipe, self.dtype, finds_grids=True)

    @property
    def kept(self) -> list[str]:
        """The layers that keep the source's own few-bit values, and that no stage changes."""
        return [path for path in self.layers if path in self.plan.precisions.kept]

    @property
    def alone(self) -> "Context":
        """For work that this rank does by itself."""
        return replace(self, cluster=Cluster())

    def split_fixed(self, weights: Weights) -> tuple[Weights, Weights]:
        """The arrays that stages may change, and those that stay in float32 or are kept."""
        precise, kept = self.plan.precisions.precise, self.plan.precisions.kept
        leaves = {f"{path}.{leaf}" for path in kept for leaf in affine.LEAVES}
        fixed = {name: a for name, a in weights.items() if name in precise or name in leaves}
        return {name: array for name, array in weights.items() if name not in fixed}, fixed

    def factorised(self, path: str, hessian: mx.array | None) -> Factors | None:
        """None on a rank without the Hessian. If this fails on any rank, it raises on all."""
        factors, failure = None, None
        try:
            factors = None if hessian is None else factorise(hessian)
        except FloatingPointError as error:
            failure = error
        for failure_of_any in filter(None, self.cluster.all_gather(failure)):
            raise failure_of_any
        if factors and factors.hessian is not hessian:
            self.report(Notice(f"{path}: its input statistics needed more damping."))
        return factors

    @contextlib.contextmanager
    def falling_back(self, path: str) -> Iterator[None]:
        """Report a Hessian that `factorised` refuses. The layer is later rounded without it."""
        try:
            yield
        except FloatingPointError as error:
            self.report(Notice(f"{path}: {error}, so it is rounded without them."))

    def pack(self, unpacked: Unpacked) -> Weights:
        """The arrays that MLX's loaders read. Refuses any that is not finite."""
        stored = {name: cast_floats(array, self.dtype) for name, array in unpacked.plain.items()}
        for path, rounded in unpacked.rounded.items():
            whole = self.network.shapes.get(f"{path}.weight", ())  # a stack is unpacked as a matrix
            rows = (whole if math.prod(whole) == rounded.codes.size else rounded.codes.shape)[:-1]
            for leaf, array in affine.pack_layer(rounded, self.dtype).items():
                stored[f"{path}.{leaf}"] = array.reshape(*rows, -1)
        if name := first_not_finite(stored):
            raise DistqError(
                f"{name} is not finite as {self.plan.precisions.dtype}. If the source's "
                "weights are finite, they are too large for that type: pass --dtype bfloat16."
            )
        return stored

    def runnable(self, weights: Weights) -> Weights:
        """Float32 weights as `Network.load` would hold them, had they been stored."""
        dtype = mx.float32 if self.network.loads_float32 else self.dtype
        return {name: cast_floats(weight, dtype) for name, weight in weights.items()}
