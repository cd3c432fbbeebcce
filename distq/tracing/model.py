"""Build a model's structure on every rank, and read its weights part by part."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import mlx.core as mx

from distq.cluster import Cluster
from distq.errors import DistqError, first_line
from distq.methods.affine import LEAVES, rows_of
from distq.methods.rotation import Rotation
from distq.methods.weights import Weights, in_groups
from distq.sources import reading
from distq.sources.folder import ModelFolder
from distq.sources.loading import build, custom_code
from distq.sources.weights import Dtypes, WeightFiles
from distq.tracing.experts import Experts
from distq.tracing.network import Network, Part
from distq.tracing.spill import Budget, SpillMap

Check = Callable[[Iterable[Weights]], None]  # sees a part's arrays as the source has them


@dataclass(frozen=True)
class StoredBlock:
    """A block in its stored types. Its experts may wait on disk."""

    network: Network
    arrays: Weights
    experts: dict[str, Experts]
    held: list[SpillMap]

    def stored(self) -> Iterator[Weights]:
        """All of its arrays, with experts a run at a time."""
        return itertools.chain([self.arrays], *(layer.values() for layer in self.held))

    def turned(self, rotation: Rotation) -> "StoredBlock":
        """Return the block in a rotated basis. Its experts change in place, so drop this one."""
        for layer in self.held:
            for run in list(layer):
                layer.put(run, rotation.applied(layer[run], self.arrays))
        return replace(self, arrays=rotation.applied(self.arrays, self.arrays))

    def load(self) -> dict[str, mx.array | Experts]:
        """Lazy weights. They take up memory from their first use until they are dropped."""
        experts = {name: self.network.ready(stack) for name, stack in self.experts.items()}
        return {**self.network.load(self.arrays), **experts}


class TracedModel:
    """A model that is read from this rank's disk. rotation: the basis that it is read in."""

    rotation: Rotation | None = None

    def __init__(self, folder: ModelFolder, trust_remote_code: bool, cluster: Cluster) -> None:
        self.folder, self.cluster = folder, cluster
        code = cluster.lead(lambda: custom_code(folder, trust_remote_code))
        model = build(folder, code)
        if not getattr(model, "layers", None):
            raise DistqError(f"{folder.name} has no stack of blocks. Give a causal language model.")
        self.network = Network(model)
        self.files = WeightFiles(folder, model, self.network.shapes, self.network.layers.keys())
        try:
            _ = self.network.dataflow
        except Exception as error:  # Untraceable, or whatever the model's own code raises
            raise DistqError(
                f"distq cannot run {folder.name} (model type {folder.config['model_type']}) one "
                f"block at a time: {first_line(error)}. Use mlx_lm.convert for this model."
            ) from error

    @property
    def is_local(self) -> bool:
        """Whether this rank has all of the weights."""
        return True

    def turned(self, rotation: Rotation | None) -> Self:
        moved = copy.copy(self)
        moved.rotation = rotation
        return moved

    def fetch(self) -> Dtypes:
        """Download the weights, and check their names and shapes."""
        return self.cluster.lead(self.files.fetch)

    def read(self, part: Part, check: Check | None = None) -> Weights:
        """One part's arrays in their stored types."""
        release = self._release(part, 0 if part is None else part + 1)
        arrays = self._open(part, release)[0]
        mx.eval(arrays)
        if check:
            check([arrays])
        return self.rotation.applied(arrays, arrays) if self.rotation else arrays

    def read_block(
        self, index: int, budget: Budget, then: int | None = None, check: Check | None = None
    ) -> StoredBlock:
        """As `read`, but no rank has to hold all of the block's experts.

        then: the block that will be read next, if that is not the one after. -1 for none.
        """
        release = self._release(index, index + 1 if then is None else then)
        (arrays, parts), experts, held = self._open(index, release), {}, []
        for path, layer in self.network.layers.items():
            if (layer.part, layer.kind) == (index, "experts"):
                held.append(self._take_experts(path, arrays, parts, release, budget))
                expand = functools.partial(_expanded, held[-1], path, layer.shape[-1])
                experts[f"{path}.weight"] = Experts(
                    layer.shape, self.network.experts_in_a_run, expand
                )
        mx.eval(arrays)
        block = StoredBlock(self.network, arrays, experts, held)
        if check:
            check(block.stored())
        return block.turned(self.rotation) if self.rotation else block

    def _release(self, part: Part, then: int) -> Callable[[], reading.Release]:
        """A function that opens the files that hold a part. then: the block to be read next."""
        return lambda: reading.released(self.folder)

    def _take_experts(
        self,
        path: str,
        arrays: Weights,
        parts: dict[str, list[mx.array]],
        release: Callable[[], reading.Release],
        budget: Budget,
    ) -> SpillMap:
        """Moves a layer's experts out of `arrays`. Each run goes by its first expert."""
        names = [name for k in LEAVES if (name := f"{path}.{k}") in arrays]
        stacks: dict[str, Iterator[mx.array]] = {}
        held = SpillMap(budget)
        with mx.stream(mx.cpu):
            for name in names:
                whole, given = arrays.pop(name), parts.pop(name, None)
                fused = given is None and len(names) == 1
                in_runs = self.files.packed_experts(name, release()) if fused else None
                stacks[name] = _drained(given) if given else in_runs or iter(whole)
            for run in in_groups(self.network.layers[path].shape[0], self.network.experts_in_a_run):
                # A slice is copied, or it would keep its whole stack alive.
                taken = {n: mx.stack([next(stack) for _ in run]) * 1 for n, stack in stacks.items()}
                held.put(run.start, taken)
        return held

    def _open(
        self, part: Part, release: Callable[[], reading.Release]
    ) -> tuple[Weights, dict[str, list[mx.array]]]:
        """A part's lazy arrays, and for those that mlx-lm stacks, the arrays that it stacks."""
        # What `sanitize` computes waits for the disk, which a GPU must not.
        with mx.stream(mx.cpu), _noting_stacks() as stacked:
            arrays = self.files.open(release())
        arrays = {name: a for name, a in arrays.items() if self.network.part_of(name) == part}
        return arrays, {name: stacked[id(a)][1] for name, a in arrays.items() if id(a) in stacked}


def _drained(arrays: list[mx.array]) -> Iterator[mx.array]:
    while arrays:
        yield arrays.pop(0)


def _expanded(held: SpillMap, path: str, width: int, run: range, in_float32: bool) -> mx.array:
    return rows_of(held[run.start], path, width, None, in_float32)


@contextlib.contextmanager
def _noting_stacks() -> Iterator[dict[int, tuple[mx.array, list[mx.array]]]]:
    """Evaluating one slice of a stack would read every expert's file entry."""
    stacked, stack = {}, mx.stack

    def noted(arrays: list[mx.array], axis: int = 0, **options: Any) -> mx.array:
        result = stack(arrays, axis, **options)
        if axis == 0:
            stacked[id(result)] = result, list(arrays)
        return result

    mx.stack = noted  # type: ignore[assignment]
    try:
        yield stacked
    finally:
        mx.stack = stack
