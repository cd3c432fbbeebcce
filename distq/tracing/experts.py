"""Run a layer of experts on tokens that are sorted by expert, a run of experts at a time.

Each expert's tokens are padded to whole tiles, so that `gather_mm` multiplies matrices, not rows.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import mlx.core as mx
import numpy as np

from distq.backend import compute, kernels
from distq.methods.cholesky import flipped
from distq.methods.weights import in_groups
from distq.tracing.pieces import frozen

_LEAST_TILE, _GREATEST_TILE = 8, 128


@dataclass(frozen=True)
class Experts:
    """A stack of matrices. `read` makes one of its `runs`, lazily.

    in_float32: or else as it is stored. held: a run stays in memory once it has been used.
    """

    shape: tuple[int, ...]
    in_a_run: int
    read: Callable[[range, bool], mx.array]
    in_float32: bool = True
    held: bool = False

    def expand(self, run: range) -> mx.array:
        return self.read(run, self.in_float32)

    @property
    def runs(self) -> list[range]:
        return in_groups(self.shape[0], self.in_a_run)

    def matrices(self, wanted: range) -> mx.array:
        """The matrices of any consecutive experts: (experts, rows, inputs)."""
        return mx.concatenate(
            [
                self.expand(run)[max(wanted.start - run.start, 0) : wanted.stop - run.start]
                for run in self.runs
                if run.start < wanted.stop and wanted.start < run.stop
            ]
        )

    def holding(self) -> "Experts":
        return replace(self, read=functools.cache(self.read), held=True)


Loaded = Mapping[str, mx.array | Experts]  # a part's weights by name, ready to run


def run_path(stack: str, run: range) -> str:
    """The path that stands for a run of a layer's experts, as if the run were a layer."""
    return f"{stack}.{run.start}"


@dataclass(frozen=True)
class Sorting:
    """order: the flattened routes, by expert. edges: where each expert's begin among those."""

    order: mx.array
    edges: list[int]

    @staticmethod
    def of(routes: mx.array, count: int) -> "Sorting":
        """Only the edges come to the host, which needs them to cut the rows into runs."""
        chosen = mx.stop_gradient(routes.reshape(-1))
        order = mx.argsort(chosen)
        edges = mx.searchsorted(chosen[order], mx.arange(count + 1, dtype=chosen.dtype))
        return Sorting(order, cast(list[int], edges.tolist()))

    def rows(self, x: mx.array, routes: mx.array) -> mx.array:
        """The inputs, sorted by expert. x: (..., 1, inputs)."""
        tokens = mx.arange(x.size // x.shape[-1]).reshape(x.shape[:-2])
        places = mx.broadcast_to(tokens, routes.shape).reshape(-1)[self.order]
        return x.reshape(-1, x.shape[-1])[places]


def run_experts(
    experts: Experts,
    tuned: Callable[[range], mx.array | None],
    rows: mx.array,
    sorting: Sorting,
    only: range | None,
) -> mx.array:
    """An output for each route. Runs with no expert of `only` give zeros.

    rows: as `sorting` gives them. tuned: the runs that carry gradients.
    """
    edges, dtype = sorting.edges, rows.dtype
    tile = int(np.clip(len(rows) // experts.shape[0] // 16 * 8, _LEAST_TILE, _GREATEST_TILE))
    parts, outputs = mx.split(rows, [edges[run.start] for run in experts.runs[1:]]), []

    def expanded(run: range) -> mx.array:
        return experts.expand(run).astype(dtype)

    for run, part in zip(experts.runs, parts, strict=True):
        tiles = _Tiles(np.array(edges[run.start : run.stop + 1]) - edges[run.start], tile)
        if not len(part) or (only and (run.stop <= only.start or only.stop <= run.start)):
            outputs.append(mx.zeros((len(part), experts.shape[1]), dtype))
        elif (weight := tuned(run)) is not None:
            outputs.append(tiles.linear(part, weight.astype(dtype)))
        elif experts.held:
            outputs.append(tiles.linear(part, expanded(run)))
        elif kernels.is_differentiating():
            outputs.append(frozen(tiles.product, functools.partial(expanded, run), part))
        else:
            outputs.append(tiles.product(part, flipped(expanded(run))))
            mx.eval(outputs[-1])  # before the next run takes memory
    return mx.concatenate(outputs)[mx.argsort(sorting.order)]


@dataclass(frozen=True)
class _Tiles:
    """edges: where each expert's rows begin, and the last one's end. size: rows in a tile."""

    edges: np.ndarray
    size: int

    def product(self, rows: mx.array, matrices: mx.array) -> mx.array:
        counts = np.diff(self.edges)
        tiles = -(-counts // self.size)
        gaps = (tiles.cumsum() - tiles) * self.size - self.edges[:-1]
        places = np.arange(len(rows)) + np.repeat(gaps, counts)
        padded = np.zeros(tiles.sum() * self.size, np.int32)
        padded[places] = np.arange(len(rows))
        experts = mx.array(np.repeat(np.arange(len(counts), dtype=np.uint32), tiles))
        tiled = rows[mx.array(padded.reshape(-1, self.size))]
        multiply = functools.partial(mx.gather_mm, rhs_indices=experts)
        outputs = compute.product(tiled, matrices, multiply).flatten(0, 1)
        return outputs[mx.array(places.astype(np.int32))]

    def linear(self, rows: mx.array, weight: mx.array) -> mx.array:
        """MLX's own gradient would make a matrix for each tile."""

        @mx.custom_function
        def linear(rows: mx.array, weight: mx.array) -> mx.array:
            return self.product(rows, flipped(weight))

        @linear.vjp
        def _(primals: tuple[mx.array, mx.array], pull: mx.array, _: mx.array) -> list[mx.array]:
            spans = mx.array(np.stack([self.edges[:-1], self.edges[1:]], 1).astype(np.uint32))
            by_span = functools.partial(mx.segmented_mm, segments=spans)
            return [self.product(pull, primals[1]), compute.product(pull.T, primals[0], by_span)]

        return cast(mx.array, linear(rows, weight))
