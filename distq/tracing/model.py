"""Build a model's structure on every rank, and hand its weights out from rank 0, part by part."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from distq.cluster import Cluster
from distq.errors import DistqError, first_line
from distq.methods.affine import LEAVES, rows_of
from distq.methods.weights import Weights
from distq.sources.folder import ModelFolder
from distq.sources.loading import build, custom_code
from distq.sources.weights import WeightFiles
from distq.tracing.experts import Experts
from distq.tracing.network import Network, Part
from distq.tracing.spill import Budget, SpillMap


@dataclass(frozen=True)
class StoredBlock:
    """A block in its stored types. Its experts may wait on disk."""

    network: Network
    arrays: Weights
    experts: dict[str, Experts]
    held: list[SpillMap]

    def stored(self) -> Iterator[Weights]:
        """All of its arrays, an expert at a time."""
        return itertools.chain([self.arrays], *(layer.values() for layer in self.held))

    def load(self) -> dict[str, mx.array | Experts]:
        """Lazy float32 weights. They take up memory from their first use until they are dropped."""
        return {**self.network.load(self.arrays), **self.experts}


class TracedModel:
    """A model whose files only rank 0 needs."""

    def __init__(self, folder: ModelFolder, trust_remote_code: bool, cluster: Cluster) -> None:
        self.folder = folder
        self._cluster = cluster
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

    def on(self, cluster: Cluster) -> "TracedModel":
        """The same model for other ranks, with the same rank 0."""
        moved = copy.copy(self)
        moved._cluster = cluster
        return moved

    def fetch(self) -> str:
        """Download the weights and check their names and shapes. Returns their main dtype."""
        return self._cluster.lead(self.files.fetch)

    def read(self, part: Part) -> Weights:
        """One part's arrays as they are stored, on every rank."""
        return self._cluster.lead_arrays(lambda: self._open(part)[0])

    def read_block(self, index: int, budget: Budget) -> StoredBlock:
        """As `read`, but no rank has to hold all of the block's experts."""
        arrays, parts = self._open(index) if self._cluster.rank == 0 else ({}, {})
        experts, held = {}, []
        for path, layer in self.network.layers.items():
            if (layer.part, layer.kind) == (index, "experts"):
                held.append(self._take_experts(path, arrays, parts, budget))
                matrix = functools.partial(_expert, held[-1], path, layer.shape[-1])
                experts[f"{path}.weight"] = Experts(layer.shape, matrix)
        return StoredBlock(self.network, self._cluster.lead_arrays(lambda: arrays), experts, held)

    def _take_experts(
        self, path: str, arrays: Weights, parts: dict[str, list[mx.array]], budget: Budget
    ) -> SpillMap:
        """Moves a layer's experts from rank 0's `arrays` to every rank."""
        names = [name for k in LEAVES if (name := f"{path}.{k}") in arrays]
        stacks: dict[str, Iterator[mx.array]] = {}
        for name in names:
            whole, given = arrays.pop(name), parts.pop(name, None)
            in_runs = self.files.packed_experts(name) if given is None and len(names) == 1 else None
            stacks[name] = _drained(given) if given else in_runs or iter(whole)

        def take() -> Weights:
            with mx.stream(mx.cpu):
                # A slice is copied, or it would keep its whole stack alive.
                return {name: next(stack) * 1 for name, stack in stacks.items()}

        held = SpillMap(budget)
        for expert in range(self.network.layers[path].shape[0]):
            held.put(expert, self._cluster.lead_arrays(take))
        return held

    def _open(self, part: Part) -> tuple[Weights, dict[str, list[mx.array]]]:
        """A part's lazy arrays, and for those that mlx-lm stacks, the arrays that it stacks."""
        # What `sanitize` computes waits for the disk, which a GPU must not.
        with mx.stream(mx.cpu), _noting_stacks() as stacked:
            arrays = self.files.open()
        arrays = {name: a for name, a in arrays.items() if self.network.part_of(name) == part}
        return arrays, {name: stacked[id(a)][1] for name, a in arrays.items() if id(a) in stacked}


def _drained(arrays: list[mx.array]) -> Iterator[mx.array]:
    while arrays:
        yield arrays.pop(0)


def _expert(held: SpillMap, path: str, width: int, expert: int) -> mx.array:
    return rows_of(held[expert], path, width, None)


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
