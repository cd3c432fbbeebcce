"""Run a layer of experts on tokens that are sorted by expert, a run of experts at a time.

Each expert's tokens are padded to whole tiles, so that `gather_mm` multiplies matrices, not rows.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import mlx.core as mx
import numpy as np

from distq.backend import kernels
from distq.methods.cholesky import flipped
from distq.methods.weights import in_groups
from distq.tracing.pieces import frozen

_LEAST_TILE, _GREATEST_TILE = 8, 128


@dataclass(frozen=True)
class Experts:
    """A stack of matrices. `expand` makes one of its `runs` in float32, lazily.

    held: a run stays in memory once it has been used.
    """

    shape: tuple[int, ...]
    in_a_run: int
    expand: Callable[[range], mx.array]
    held: bool = False

    @property
    def runs(self) -> list[range]:
        return in_groups(self.shape[0], self.in_a_run)

    def matrices(self, wanted: range) -> mx.array:
        """The float32 matrices of any consecutive experts: (experts, rows, inputs)."""
        return mx.concatenate(
            [
                self.expand(run)[max(wanted.start - run.start, 0) : wanted.stop - run.start]
                for run in self.runs
                if run.start < wanted.stop and wanted.start < run.stop
            ]
        )

    def holding(self) -> "Experts":
        return Experts(self.shape, self.in_a_run, functools.cache(self.expand), True)


Loaded = Mapping[str, mx.array | Experts]  # a part's weights by name, ready to run


def run_path(stack: str, run: range) -> str:
    """The path that stands for a run of a layer's experts, as if the run were a layer."""
    return f"{stack}.{run.start}"


def by_expert(x: mx.array, routes: mx.array, count: int) -> tuple[mx.array, list[int], np.ndarray]:
    """The inputs sorted by expert, where each expert's begin, and which routes they are.

    x: (..., 1, inputs).
    """
    chosen = np.asarray(routes).reshape(-1)
    order = np.argsort(chosen, kind="stable")
    tokens = np.arange(x.size // x.shape[-1]).reshape(x.shape[:-2])
    rows = _picked(x.reshape(-1, x.shape[-1]), np.broadcast_to(tokens, routes.shape).flat[order])
    return rows, np.searchsorted(chosen[order], np.arange(count + 1)).tolist(), order


def run_experts(
    experts: Experts,
    tuned: Callable[[range], mx.array | None],
    x: mx.array,
    routes: mx.array,
    only: range | None,
) -> mx.array:
    """Runs with no expert of `only` give zeros; `tuned` ones carry gradients."""
    rows, edges, order = by_expert(x, routes, experts.shape[0])
    tile = int(np.clip(len(rows) // experts.shape[0] // 16 * 8, _LEAST_TILE, _GREATEST_TILE))
    parts, outputs = mx.split(rows, [edges[run.start] for run in experts.runs[1:]]), []
    for run, part in zip(experts.runs, parts, strict=True):
        tiles = _Tiles(np.array(edges[run.start : run.stop + 1]) - edges[run.start], tile)
        if not len(part) or (only and (run.stop <= only.start or only.stop <= run.start)):
            outputs.append(mx.zeros((len(part), experts.shape[1])))
        elif (weight := tuned(run)) is not None:
            outputs.append(tiles.linear(part, weight))
        elif experts.held:
            outputs.append(tiles.linear(part, experts.expand(run)))
        elif kernels.is_differentiating():
            outputs.append(frozen(tiles.product, functools.partial(experts.expand, run), part))
        else:
            outputs.append(tiles.product(part, flipped(experts.expand(run))))
            mx.eval(outputs[-1])  # before the next run takes memory
    return _picked(mx.concatenate(outputs), np.argsort(order)).reshape(*routes.shape, 1, -1)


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
        return _picked(mx.gather_mm(tiled, matrices, rhs_indices=experts).flatten(0, 1), places)

    def linear(self, rows: mx.array, weight: mx.array) -> mx.array:
        """MLX's own gradient would make a matrix for each tile."""

        @mx.custom_function
        def linear(rows: mx.array, weight: mx.array) -> mx.array:
            return self.product(rows, flipped(weight))

        @linear.vjp
        def _(primals: tuple[mx.array, mx.array], pull: mx.array, _: mx.array) -> list[mx.array]:
            spans = mx.array(np.stack([self.edges[:-1], self.edges[1:]], 1).astype(np.uint32))
            return [self.product(pull, primals[1]), mx.segmented_mm(pull.T, primals[0], spans)]

        return cast(mx.array, linear(rows, weight))


def _picked(rows: mx.array, places: np.ndarray) -> mx.array:
    """The rows in the given order, without a copy if they are in it already."""
    if np.array_equal(places, np.arange(len(rows))):
        return rows
    return rows[mx.array(places.astype(np.int32))]
