"""ADMM: revise all of a layer's codes and grids at once, which GPTQ's one sweep cannot do.

With the Hessian H, the output Fisher G and Δ = Ŵ − W, the error is tr(G Δ H Δᵀ). ADMM (Boyd et
al., 2011) alternates between a free weight, which minimises that error plus ρ times its distance
from the rounded one, and a rounded weight, which is the nearest on a refitted grid. While ρ is low
the codes move freely; it rises until they freeze.

The free weight solves G Y H + ρ Y = R, with G and H scaled so that most of their eigenvalues are
near 1. An exact solution needs their eigenvectors, which only a CPU can find. So each step takes
one iteration towards it, preconditioned by (G + s)⁻¹ and (H + s)⁻¹: three matmuls, which gain as
much. Its stride is exact for an eigenvalue of 1. With a shorter one, many codes never freeze.

The grid is always one that the checkpoint's dtype holds: at 8 bits, rounding it afterwards to
bfloat16 would cost several times the codes' own error.
"""

import functools
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.methods.cholesky import bulk_diagonal, factorise, flipped
from distq.methods.grid import Grid, Rounded, group_sums, nearest_codes, round_positions
from distq.methods.weights import in_groups

WIDEST_BAND, WEIGHTS_IN_A_STEP, STEPS_IN_A_WAIT = 2048, 2**24, 8
# Tuned on layers of SmolLM2-135M and 1.7B. The last codes freeze a little above ρ = 1.
_FIRST_RHO, _LAST_RHO = 0.45, 1.15
_SHIFT, _OVERSHOOT = 0.8, 1.25
_BRAKE = 0.4  # so the iteration converges while no stride goes 3.5 times too far; 2.7 is the most


@dataclass(frozen=True)
class Curvature:
    """H or G, or a stack of them. inverse: (it ÷ spread ÷ spreadᵀ + s)⁻¹.

    spread²: its diagonal without its greatest directions, so that one range of ρ suits any layer.
    """

    matrix: mx.array
    spread: mx.array
    inverse: mx.array

    @staticmethod
    def of(matrix: mx.array) -> "Curvature":
        spread, identity = mx.sqrt(bulk_diagonal(matrix)), mx.eye(matrix.shape[-1])
        shifted = matrix / spread[..., None] / spread[..., None, :] + _SHIFT * identity
        inverse = factorise(shifted).solve(mx.broadcast_to(identity, matrix.shape))
        mx.eval(inverse)
        return Curvature(matrix, spread, inverse)

    def some(self, run: slice) -> "Curvature":
        return Curvature(self.matrix[run], self.spread[run], self.inverse[run])


def bands_of(hessian: mx.array) -> list[tuple[slice, Curvature]]:
    """A wide layer is revised one band of columns after another. hessian: (..., inputs, inputs)."""
    inputs = hessian.shape[-1]
    width = -(-inputs // (128 * -(-inputs // WIDEST_BAND))) * 128
    bands = (slice(start, start + width) for start in range(0, inputs, width))
    return [(band, Curvature.of(hessian[..., band, band])) for band in bands]


def revise(
    weight: mx.array,
    rounded: Rounded,
    hessian: mx.array,
    bands: list[tuple[slice, Curvature]],
    output_fisher: mx.array | None,
    steps: int,
    dtype: mx.Dtype,
) -> Rounded:
    """The result is never worse than `rounded`.

    weight: (rows, inputs) or (experts, rows, inputs), with a Hessian for each expert.
    output_fisher: (tiles, tile, tile), for all experts alike.
    """
    fisher, done = None if output_fisher is None else Curvature.of(output_fisher), []
    tile = 1 if output_fisher is None else output_fisher.shape[-1]
    unit = weight.shape[1] if weight.ndim == 3 else tile  # the rows that must stay together
    together = max(1, WEIGHTS_IN_A_STEP // (unit * bands[0][1].matrix.shape[-1]))
    for group in in_groups(len(weight) // (1 if weight.ndim == 3 else tile), together):
        run = slice(group.start, group.stop)
        if weight.ndim == 3:
            given = hessian[run], [(band, one.some(run)) for band, one in bands], fisher
        else:
            given = hessian, bands, fisher and fisher.some(run)
            run = slice(tile * run.start, tile * run.stop)
        start = rounded.changed(lambda array, run=run: array[run])  # type: ignore[misc]
        done.append(_revise_bands(weight[run], start, *given, steps, dtype))
        mx.eval(done[-1].arrays())
    return Rounded.join(done)


def _revise_bands(
    weight: mx.array,
    rounded: Rounded,
    hessian: mx.array,
    bands: list[tuple[slice, Curvature]],
    rows: Curvature | None,
    steps: int,
    dtype: mx.Dtype,
) -> Rounded:
    size = weight.shape[-1] // rounded.grid.scales.shape[-2]
    parts = [rounded.columns(band, size) for band, _ in bands]
    for index, (band, columns) in enumerate(bands):
        pull = mx.zeros(parts[index].codes.shape)  # of the other bands' errors on this one
        if len(bands) > 1:
            errors = mx.concatenate([part.expand() for part in parts], axis=-1) - weight
            pull = errors @ flipped(hessian[..., band, :]) - errors[..., band] @ columns.matrix
        parts[index] = _revise_band(
            weight[..., band], parts[index], pull, rows, columns, steps, dtype
        )
    return Rounded.join(parts, axis=weight.ndim - 1)


def _revise_band(
    weight: mx.array,
    start: Rounded,
    pull: mx.array,
    rows: Curvature | None,
    columns: Curvature,
    steps: int,
    dtype: mx.Dtype,
) -> Rounded:
    def by_tile(tiles: mx.array, matrix: mx.array) -> mx.array:
        return (tiles @ mx.unflatten(matrix, -2, (len(tiles), -1))).reshape(matrix.shape)

    def weighed(matrix: mx.array) -> mx.array:
        return matrix if rows is None else by_tile(rows.matrix, matrix)

    def gains_from(found: Rounded) -> mx.array:
        """The two errors' difference takes one product, where they would take two."""
        new, old = found.expand() - weight, start.expand() - weight
        slope = mx.addmm(pull, new + old, columns.matrix, beta=2)
        return (weighed(new - old) * slope).sum((-2, -1), keepdims=True) < 0

    def solve(free: mx.array, excess: mx.array) -> mx.array:
        """One iteration on G Y H + ρ Y = R. G's tiles are the narrower, so G is used twice."""
        if rows is None:
            return -(excess @ columns.inverse)
        inner = _shifted(free, by_tile(rows.inverse, excess))
        return mx.addmm(by_tile(rows.inverse, free), inner, columns.inverse, beta=_SHIFT)

    spread = columns.spread[..., None, :] * (1 if rows is None else rows.spread.reshape(-1, 1))
    shares = mx.unflatten(mx.square(columns.spread), -1, (start.grid.scales.shape[-2], -1))
    shares = (shares / shares.sum(-1, keepdims=True))[..., None, :, :]
    rhos, pushed = np.linspace(_FIRST_RHO, _LAST_RHO, steps + 1).tolist(), weighed(pull) / spread
    grid, spread = start.grid, mx.contiguous(mx.broadcast_to(spread, weight.shape))
    weight, snapped, dual = mx.contiguous(weight), start.expand(), mx.zeros(weight.shape)
    free = before = dual
    for step, (rho, next_rho) in enumerate(zip(rhos, [*rhos[1:], rhos[-1]], strict=True)):
        own = rho - _SHIFT if rows is None else rho + _SHIFT**2
        stride = (1 + _SHIFT) ** (1 if rows is None else 2) / (1 + rho)
        given = snapped, weight, dual, spread
        braked, excess = _posed(free, before, *given, pushed, mx.array(rho), mx.array(own))
        before, (free, aim) = free, _moved(braked, solve(braked, excess), *given, mx.array(stride))
        positions = grid.positions(aim)
        codes = _nearest(positions, mx.array(grid.top, mx.float32))
        grid = _fitted(grid, grid.grouped(codes), grid.grouped(aim), shares).settled(dtype)
        snapped = grid.expand(codes)
        dual = _scaled_miss(aim, snapped, mx.array(rho / next_rho))
        if step % STEPS_IN_A_WAIT == STEPS_IN_A_WAIT - 1:
            mx.eval(snapped, dual, free, before, grid.scales, grid.biases)
    found = round_positions(grid, positions)
    gains, new = gains_from(found), found.arrays()
    chosen = {
        key: mx.where(gains[..., None] if key in ("scales", "biases") else gains, new[key], old)
        for key, old in start.arrays().items()
    }
    return Rounded.from_arrays(chosen, grid)


_fused = functools.partial(mx.compile, shapeless=True)
_nearest = _fused(nearest_codes)


@_fused
def _posed(
    free: mx.array,
    before: mx.array,
    snapped: mx.array,
    weight: mx.array,
    dual: mx.array,
    spread: mx.array,
    pushed: mx.array,
    rho: mx.array,
    own: mx.array,
) -> tuple[mx.array, mx.array]:
    """Y, with its last move braked, and own · Y − R."""
    braked = free - _BRAKE * (free - before)
    return braked, own * braked + pushed - rho * (snapped - weight - dual) * spread


@_fused
def _shifted(free: mx.array, less: mx.array) -> mx.array:
    return _SHIFT * free - less


@_fused
def _moved(
    free: mx.array,
    solved: mx.array,
    snapped: mx.array,
    weight: mx.array,
    dual: mx.array,
    spread: mx.array,
    stride: mx.array,
) -> tuple[mx.array, mx.array]:
    """The next Y, and the weight that is to be rounded."""
    free = free + stride * (solved - free)
    return free, snapped + _OVERSHOOT * (weight + free / spread - snapped) + dual


@_fused
def _scaled_miss(aim: mx.array, snapped: mx.array, factor: mx.array) -> mx.array:
    return (aim - snapped) * factor


def _fitted(grid: Grid, codes: mx.array, aims: mx.array, shares: mx.array) -> Grid:
    """Each group's least-squares line from codes to aims. Equal codes keep their scale."""
    middle = group_sums(codes * shares)
    centred = codes - middle
    weighted = centred * shares
    rise = group_sums(weighted * aims) + 1e-3 * grid.scales
    scales = rise / (group_sums(weighted * centred) + 1e-3)
    return Grid(scales, group_sums(aims * shares) - scales * middle, grid.bits)
