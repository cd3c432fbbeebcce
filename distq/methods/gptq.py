"""GPTQ: round columns in turn, and let the columns that are left absorb each error.

This is arXiv:2210.17323 in its LDL form. With the Hessian H = L Lᵀ, columns are taken from the last
to the first, column j is rounded from w_j + Σ_{k>j} (w_k − ŵ_k) L_kj / L_jj, and the output error
is Σ_j L_jj² · miss_j². Groups stay fixed, so the checkpoint needs no permutation.

A weight is (rows, inputs), or a stack of them. Inside, each is transposed, so that a column is
contiguous. A step costs two kernels, however many rows and experts it has, and rounds a few
columns at once. Those cannot make up for one another, but are under 2% of a column's partners.
"""

import functools
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from distq.methods.cholesky import Factors, Split, Triangle, diagonal, flipped, halves, rows_at
from distq.methods.grid import Grid, Rounded, held_as, no_offsets, round_positions

_TILE, _STEPS_AT_LEAST = 64, 64
COLUMNS_IN_A_WAIT = 2048

# (the span's first column, what later columns push onto it, its links) -> its errors
Settle = Callable[[int, mx.array, mx.array], mx.array]


def columns_in_a_step(inputs: int) -> int:
    return next(
        count for count in (16, 8, 4, 2, 1) if count == 1 or count * _STEPS_AT_LEAST <= inputs
    )


def round_columns(weight: mx.array, factors: Factors, grid: Grid) -> Rounded:
    """weight: (rows, inputs). factors: of the Hessian, (inputs, inputs)."""
    step = columns_in_a_step(weight.shape[-1])
    columns = rows_at(flipped(weight), factors.order)
    groups = factors.order // (weight.shape[-1] // grid.scales.shape[-2])
    scales, biases = _by_group(grid)
    codes: list[mx.array] = []

    def settle(start: int, pushed: mx.array, links: mx.array) -> mx.array:
        span = slice(start, start + links.shape[-1])
        heights = columns[..., span, :] - rows_at(biases, groups[..., span])
        steps = rows_at(scales, groups[..., span])
        inverses = flipped(links * _within_steps(links.shape[-1], step))
        aims = mx.addmm(heights, inverses, pushed)
        shares = inverses @ flipped(links * _before_steps(links.shape[-1], step))
        found = grid.nearest(_tile(aims, heights, steps, grid, shares, step))
        codes.append(grid.codes_at(found))
        errors = heights - found * steps
        _evaluate_now_and_then(span, errors, codes)
        return errors

    links = _with_inverses(factors.lower, factors.inverse, step)
    _backwards(links, mx.broadcast_to(mx.array(0.0), columns.shape), _TILE, settle)
    found = flipped(rows_at(mx.concatenate(codes[::-1], axis=-2), mx.argsort(factors.order)))
    return Rounded(grid, mx.contiguous(found), no_offsets(found.shape))


def revise(weight: mx.array, hessian: mx.array, rounded: Rounded, dtype: mx.Dtype) -> Rounded:
    """One pass of coordinate descent under H: each group's scale and bias, and then its codes."""
    grid, codes = rounded.grid, mx.contiguous(flipped(rounded.codes))
    size, by_group = weight.shape[-1] // grid.scales.shape[-2], _by_group(grid)
    step = columns_in_a_step(weight.shape[-1])
    fitted: list[tuple[mx.array, mx.array]] = []
    positions: list[mx.array] = []

    def settle_group(start: int, pull: mx.array, links: mx.array) -> mx.array:
        span, own = slice(start, start + size), slice(start // size, start // size + 1)
        old = codes[..., span, :].astype(mx.float32)
        scale, bias = (a[..., own, :] for a in by_group)
        new_scale, new_bias = _refit(pull, links, old, scale, bias, dtype)
        fitted.append((new_scale, new_bias))
        moved = old * (scale - new_scale) + (bias - new_bias)
        pull = mx.addmm(pull, links, moved)
        pivots = diagonal(links)[..., None]
        heights = old * new_scale
        shares = flipped(links * _before_steps(size, step)) / pivots
        found = _tile(heights + pull / pivots, heights, new_scale, grid, shares, step)
        change = heights - grid.nearest(found) * new_scale
        # Codes that move in one step can overshoot together.
        harms = mx.ones((1, size)) @ (change * mx.addmm(pull, links, change, 0.5)) > 0
        positions.append(mx.where(harms, old, found))
        errors = moved + change * ~harms
        _evaluate_now_and_then(span, errors, positions, fitted)
        return errors

    pull = hessian @ flipped(weight - rounded.expand())
    mx.eval(pull)
    _backwards(hessian, pull, size, settle_group)
    scales, biases = (
        mx.contiguous(flipped(mx.concatenate(list(parts), axis=-2)))[..., None]
        for parts in zip(*fitted[::-1], strict=True)
    )
    found = mx.contiguous(flipped(mx.concatenate(positions[::-1], axis=-2)))
    return round_positions(Grid(scales, biases, grid.bits), found)


def _backwards(
    links: Triangle, pushed: mx.array, width: int, settle: Settle, start: int = 0
) -> mx.array:
    """Settle spans of columns from last to first. Column k pushes error_k · links_kj onto j."""
    if isinstance(links, mx.array) and links.shape[-1] <= width:
        return settle(start, pushed, links)
    split = halves(links, width)
    later = _backwards(
        split.second, pushed[..., split.half :, :], width, settle, start + split.half
    )
    pushed = mx.addmm(pushed[..., : split.half, :], flipped(split.below), later)
    return mx.concatenate([_backwards(split.first, pushed, width, settle, start), later], axis=-2)


def _tile(
    aims: mx.array, heights: mx.array, steps: mx.array, grid: Grid, shares: mx.array, step: int
) -> mx.array:
    """Where each column falls, in codes, when its turn comes.

    aims, heights: above their biases. shares: [j, k], of column k's error that moves j's aim.
    """
    greatest, steps = mx.array(grid.top, mx.float32), mx.broadcast_to(steps, heights.shape)
    for start in reversed(range(step, aims.shape[-2], step)):
        own = ..., slice(start, start + step), slice(None)
        if grid.is_affine:
            miss = _miss(aims[own], heights[own], steps[own], greatest)
        else:
            miss = heights[own] - grid.nearest(aims[own] / steps[own]) * steps[own]
        aims = mx.addmm(aims, shares[..., own[1]], miss)
    return aims / steps


def _with_inverses(lower: Triangle, inverse: Triangle, step: int) -> Triangle:
    """L, with the small triangle of each step inverted."""
    if isinstance(lower, Split) and isinstance(inverse, Split):
        first = _with_inverses(lower.first, inverse.first, step)
        return Split(first, lower.below, _with_inverses(lower.second, inverse.second, step))
    assert isinstance(lower, mx.array) and isinstance(inverse, mx.array)
    return mx.where(_within_steps(lower.shape[-1], step), inverse, lower)


@functools.cache
def _within_steps(width: int, step: int) -> mx.array:
    return mx.array(np.equal.outer(*[np.arange(width) // step] * 2))


@functools.cache
def _before_steps(width: int, step: int) -> mx.array:
    return mx.array(np.greater.outer(*[np.arange(width) // step] * 2))


@functools.partial(mx.compile, shapeless=True)
def _miss(aim: mx.array, height: mx.array, step: mx.array, top: mx.array) -> mx.array:
    return height - mx.clip(mx.round(aim / step), 0, top) * step


def _refit(
    pull: mx.array,
    hessian: mx.array,
    codes: mx.array,
    scale: mx.array,
    bias: mx.array,
    dtype: mx.Dtype,
) -> tuple[mx.array, mx.array]:
    """A group's least-squares scale and bias, where they gain once `dtype` has rounded them."""
    ones = mx.ones((1, codes.shape[-2]))  # on a CPU a matmul is several times quicker than `sum`
    column_sums = ones @ hessian
    mass = column_sums.sum(-1, keepdims=True)
    # Centring the codes under H makes the scale's and the bias's equations independent.
    centre = column_sums @ codes / mass
    centred = codes - centre
    spread = ones @ ((hessian @ centred) * centred) + 1e-4 * mass
    tilt, lift = ones @ (pull * centred), ones @ pull
    new_scale = held_as(scale + tilt / spread, dtype)
    stretch = new_scale - scale
    new_bias = held_as(bias + lift / mass - stretch * centre, dtype)
    shift = new_bias - bias + stretch * centre
    gains = stretch * (2 * tilt - stretch * spread) + shift * (2 * lift - shift * mass) > 0
    gains &= new_scale != 0
    return mx.where(gains, new_scale, scale), mx.where(gains, new_bias, bias)


def _by_group(grid: Grid) -> tuple[mx.array, mx.array]:
    """Scales and biases: (groups, rows)."""
    return mx.contiguous(flipped(grid.scales[..., 0])), mx.contiguous(flipped(grid.biases[..., 0]))


def _evaluate_now_and_then(span: slice, *results: object) -> None:
    """Keeps the graph small, and with it the GPU's work behind any one wait."""
    if -span.start % COLUMNS_IN_A_WAIT < span.stop - span.start:
        mx.eval(results)
