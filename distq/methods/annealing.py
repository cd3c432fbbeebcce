"""Revise all of a layer's codes and grids at once, which rounding them in turn cannot do.

The error is tr(G Δ H Δᵀ), with Δ = Ŵ − W. ADMM (Boyd et al., 2011) alternates between a free
weight, which minimises that error plus ρ times its distance from the rounded one, and a rounded
weight, which is the nearest on a refitted grid. While ρ is low the codes move freely; it rises
until they freeze. In the eigenbases of G and H the free step is exact, and is four matmuls.
The grid is always one that the checkpoint's dtype holds: at 8 bits, rounding it afterwards to
bfloat16 would cost several times the codes' own error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.methods.grid import Grid, Rounded, round_positions

_WIDEST_BAND = 2048  # an eigendecomposition runs on the CPU, in cubic time
_ROWS_WITHOUT_GRAM = 512
# Codes freeze between the first two. Steps at lower pulls only forget the start.
_FIRST_PULL, _LAST_PULL, _QUENCH = 0.4, 0.85, 1.4


@dataclass(frozen=True)
class Basis:
    """The eigenpairs of a Gram once it is scaled to a unit diagonal, which was spread²."""

    spread: mx.array
    values: mx.array
    vectors: mx.array

    @staticmethod
    def of(gram: mx.array) -> "Basis":
        spread = mx.sqrt(mx.diag(gram))
        values, vectors = np.linalg.eigh(np.asarray(gram / mx.outer(spread, spread)))
        return Basis(spread, mx.array(values.clip(1e-6)), mx.array(np.ascontiguousarray(vectors)))


def column_bases(
    gram: mx.array | None, inputs: int, owners: Sequence[int], cluster: Cluster
) -> list[tuple[slice, Basis]]:
    """Wide layers are annealed one band of columns after another. Only `owners` have the Gram."""
    width = -(-inputs // (128 * -(-inputs // _WIDEST_BAND))) * 128
    bands = [slice(start, start + width) for start in range(0, inputs, width)]
    mine = {
        i: vars(Basis.of(gram[band, band]))
        for i, band in enumerate(bands)
        if gram is not None and owners[i % len(owners)] == cluster.rank
    }
    shared = cluster.share({f"{i} {k}": a for i, basis in mine.items() for k, a in basis.items()})
    return [
        (band, Basis(*(shared[f"{i} {key}"] for key in ("spread", "values", "vectors"))))
        for i, band in enumerate(bands)
    ]


def row_bases(output_gram: mx.array | None) -> list[Basis]:
    return [] if output_gram is None else [Basis.of(tile) for tile in output_gram]


def anneal(
    weight: mx.array,
    rounded: Rounded,
    gram: mx.array,
    bands: list[tuple[slice, Basis]],
    by_tile: list[Basis],
    steps: int,
    dtype: mx.Dtype,
) -> Rounded:
    """Never worse. by_tile: those of the output Gram, whose tiles' rows are independent."""
    size = len(by_tile[0].values) if by_tile else _ROWS_WITHOUT_GRAM
    tiles = []
    for start in range(0, len(weight), size):
        rows = slice(start, start + size)
        felt = by_tile[start // size] if by_tile else None
        tiles.append(
            _anneal_tile(weight[rows], rounded.rows(rows), gram, bands, felt, steps, dtype)
        )
        mx.eval(tiles[-1].arrays())
    return Rounded.join(tiles)


def _anneal_tile(
    weight: mx.array,
    rounded: Rounded,
    gram: mx.array,
    bands: list[tuple[slice, Basis]],
    rows: Basis | None,
    steps: int,
    dtype: mx.Dtype,
) -> Rounded:
    size = weight.shape[1] // rounded.grid.scales.shape[1]
    parts = [rounded.columns(band, size) for band, _ in bands]
    for index, (band, columns) in enumerate(bands):
        # The band's best free value, with the other bands as they stand.
        error = weight - mx.concatenate([part.expand() for part in parts], axis=1)
        pull = (error @ gram[band].T / columns.spread) @ columns.vectors / columns.values
        centre = parts[index].expand() + pull @ columns.vectors.T / columns.spread
        parts[index] = _anneal_band(centre, parts[index], rows, columns, steps, dtype)
    return Rounded.join(parts, axis=1)


def _anneal_band(
    centre: mx.array,
    start: Rounded,
    rows: Basis | None,
    columns: Basis,
    steps: int,
    dtype: mx.Dtype,
) -> Rounded:
    spread = columns.spread if rows is None else mx.outer(rows.spread, columns.spread)
    values = columns.values if rows is None else mx.outer(rows.values, columns.values)
    shares = mx.square(columns.spread).reshape(start.grid.scales.shape[1], -1)
    shares = shares / shares.sum(-1, keepdims=True)

    def into_basis(change: mx.array) -> mx.array:
        turned = (change * spread) @ columns.vectors
        return turned if rows is None else rows.vectors.T @ turned

    def out_of_basis(turned: mx.array) -> mx.array:
        return (turned if rows is None else rows.vectors @ turned) @ columns.vectors.T / spread

    def error(rounded: Rounded) -> mx.array:
        return (values * mx.square(into_basis(rounded.expand() - centre))).sum()

    pulls = [*np.geomspace(_FIRST_PULL, _LAST_PULL, steps).tolist(), _QUENCH]
    grid, snapped, debt = start.grid, start.expand(), mx.zeros(centre.shape)
    for pull, next_pull in zip(pulls, [*pulls[1:], pulls[-1]], strict=True):
        base = centre + debt
        aim = base + out_of_basis(into_basis(snapped - base) * (pull / (values + pull)))
        positions = grid.positions(aim)
        codes = grid.nearest(positions)
        grid = _fitted(grid, grid.grouped(codes), grid.grouped(aim), shares).settled(dtype)
        snapped = grid.expand(codes)
        debt = (aim - snapped) * (pull / next_pull)
        mx.eval(snapped, debt, grid.scales, grid.biases)
    found = round_positions(grid, positions)
    return found if error(found) < error(start) else start


def _fitted(grid: Grid, codes: mx.array, aims: mx.array, shares: mx.array) -> Grid:
    """Each group's least-squares line from codes to aims. Equal codes keep their scale."""
    middle = (codes * shares).sum(-1, keepdims=True)
    centred = codes - middle
    weighted = centred * shares
    rise = (weighted * aims).sum(-1, keepdims=True) + 1e-3 * grid.scales
    scales = rise / ((weighted * centred).sum(-1, keepdims=True) + 1e-3)
    return Grid(scales, (aims * shares).sum(-1, keepdims=True) - scales * middle, grid.bits)
