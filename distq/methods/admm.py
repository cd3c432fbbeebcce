"""ADMM: revise all of a layer's codes and grids at once, which GPTQ's one sweep cannot do.

With the Hessian H, the output Fisher G and Δ = Ŵ − W, the error is tr(G Δ H Δᵀ). ADMM (Boyd et
al., 2011) alternates between a free weight, which minimises that error plus ρ times its distance
from the rounded one, and a rounded weight, which is the nearest on a refitted grid. While ρ is low
the codes move freely; it rises until they freeze. In the eigenbases of G and H the free step is
exact, and is four matmuls.

The grid is always one that the checkpoint's dtype holds: at 8 bits, rounding it afterwards to
bfloat16 would cost several times the codes' own error.
"""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.methods.grid import Grid, Rounded, round_positions

_WIDEST_BAND = 2048  # an eigendecomposition runs on the CPU, in cubic time
_ROWS_WITHOUT_FISHER = 512
# Values of ρ. Codes freeze between the first two, and a lower one only forgets the start.
_FIRST_RHO, _LAST_RHO, _FINAL_RHO = 0.4, 0.85, 1.4


@dataclass(frozen=True)
class Basis:
    """The eigenpairs of H or G, once it is scaled to a unit diagonal. spread²: its own diagonal."""

    spread: mx.array
    values: mx.array
    vectors: mx.array

    @staticmethod
    def of(matrix: mx.array) -> "Basis":
        spread = mx.sqrt(mx.diag(matrix))
        values, vectors = np.linalg.eigh(np.asarray(matrix / mx.outer(spread, spread)))
        return Basis(spread, mx.array(values.clip(1e-6)), mx.array(np.ascontiguousarray(vectors)))


def bands_of(inputs: int) -> list[slice]:
    """A wide layer is revised one band of columns after another."""
    width = -(-inputs // (128 * -(-inputs // _WIDEST_BAND))) * 128
    return [slice(start, start + width) for start in range(0, inputs, width)]


def row_bases(output_fisher: mx.array | None) -> list[Basis]:
    return [] if output_fisher is None else [Basis.of(tile) for tile in output_fisher]


def revise(
    weight: mx.array,
    rounded: Rounded,
    hessian: mx.array,
    by_band: list[Basis],
    by_tile: list[Basis],
    steps: int,
    dtype: mx.Dtype,
) -> Rounded:
    """The result is never worse than `rounded`. weight: (rows, inputs). hessian: (inputs, inputs).

    by_band: the Hessian's bases. by_tile: the output Fisher's, whose tiles are independent.
    """
    size = len(by_tile[0].values) if by_tile else _ROWS_WITHOUT_FISHER
    bands, tiles = list(zip(bands_of(len(hessian)), by_band, strict=True)), []
    for start in range(0, len(weight), size):
        rows, basis = slice(start, start + size), by_tile[start // size] if by_tile else None
        tile = _revise_tile(weight[rows], rounded.rows(rows), hessian, bands, basis, steps, dtype)
        mx.eval(tile.arrays())
        tiles.append(tile)
    return Rounded.join(tiles)


def _revise_tile(
    weight: mx.array,
    rounded: Rounded,
    hessian: mx.array,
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
        move = (error @ hessian[band].T / columns.spread) @ columns.vectors / columns.values
        centre = parts[index].expand() + move @ columns.vectors.T / columns.spread
        parts[index] = _revise_band(centre, parts[index], rows, columns, steps, dtype)
    return Rounded.join(parts, axis=1)


def _revise_band(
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

    rhos = [*np.geomspace(_FIRST_RHO, _LAST_RHO, steps).tolist(), _FINAL_RHO]
    grid, snapped, dual = start.grid, start.expand(), mx.zeros(centre.shape)
    for rho, next_rho in zip(rhos, [*rhos[1:], rhos[-1]], strict=True):
        base = centre + dual
        aim = base + out_of_basis(into_basis(snapped - base) * (rho / (values + rho)))
        positions = grid.positions(aim)
        codes = grid.nearest(positions)
        grid = _fitted(grid, grid.grouped(codes), grid.grouped(aim), shares).settled(dtype)
        snapped = grid.expand(codes)
        dual = (aim - snapped) * (rho / next_rho)
        mx.eval(snapped, dual, grid.scales, grid.biases)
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
