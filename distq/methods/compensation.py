"""Round columns in turn, and let the columns that are left absorb each error.

GPTQ (arXiv:2210.17323), in its LDL form: with H = L Lᵀ, columns are taken from the last to the
first, column j is rounded from w_j + Σ_{k>j} (w_k − ŵ_k) L_kj / L_jj, and the output error is
Σ_j L_jj² · miss_j². Groups stay fixed, so the checkpoint needs no permutation.
"""

import mlx.core as mx
import numpy as np

from distq.methods.factors import Factors, spans
from distq.methods.grid import Grid, Rounded, held_as, round_positions

_TILE = 48
_GROUPS_AT_ONCE = 8


def round_with_compensation(weight: mx.array, factors: Factors, grid: Grid) -> Rounded:
    """weight: (rows, inputs)."""
    return _sweep(weight, weight, factors.panels, factors.order, grid)


def polish(weight: mx.array, gram: mx.array, rounded: Rounded) -> Rounded:
    """One pass of coordinate descent: each code becomes the best one given all the others."""
    current = rounded.expand()
    aims = current + (weight - current) @ gram / mx.diag(gram)
    panels = [gram[span.start :, span] for span in spans(len(gram))]
    return _sweep(current, aims, panels, mx.arange(len(gram)), rounded.grid)


def _sweep(
    base: mx.array, aims: mx.array, panels: list[mx.array], order: mx.array, grid: Grid
) -> Rounded:
    """Round `aims` in reverse order. Column k adds (base_k − ŵ_k) · L_kj / L_jj to an earlier j."""
    groups = np.asarray(order) // (base.shape[1] // grid.scales.shape[1])
    scales, biases = (np.array(a)[..., 0].T.copy() for a in (grid.scales, grid.biases))
    ordered = mx.contiguous(base.T)[order]
    aims = ordered if aims is base else mx.contiguous(aims.T)[order]
    bases, positions = np.asarray(ordered), np.empty(ordered.shape, np.float32)
    low, top = np.zeros(len(base), np.float32), np.full(len(base), grid.top, np.float32)

    def tile(start: int, aims: mx.array, links: mx.array) -> mx.array:
        # One column is too little work for a kernel launch, so a tile's loop runs in NumPy.
        span = slice(start, start + len(aims))
        steps, floors, within = scales[groups[span]], biases[groups[span]], np.array(links).T.copy()
        # Row j holds column j's aim until it is rounded, and its error from then on.
        rows, heights, found = np.asarray(aims) - floors, bases[span] - floors, positions[span]
        for j in reversed(range(len(rows))):
            code = np.rint(np.divide(within[j, j:] @ rows[j:], steps[j], out=found[j]))
            np.subtract(heights[j], np.minimum(np.maximum(code, low), top) * steps[j], out=rows[j])
        return mx.array(rows)

    def halves(start: int, aims: mx.array, links: mx.array) -> mx.array:
        if len(aims) <= _TILE:
            return tile(start, aims, links)
        half = len(aims) // 2
        later = halves(start + half, aims[half:], links[half:, half:])
        pushed = aims[:half] + links[half:, :half].T @ later
        return mx.concatenate([halves(start, pushed, links[:half, :half]), later])

    errors = ordered[:0]
    for span, panel in zip(spans(len(order))[::-1], panels[::-1], strict=True):
        width, pivots = panel.shape[1], mx.diagonal(panel)
        pushed = aims[span] + panel[width:].T @ errors / pivots[:, None]
        errors = mx.concatenate([halves(span.start, pushed, panel[:width] / pivots), errors])
    return round_positions(grid, mx.contiguous(mx.array(positions)[mx.argsort(order)].T))


def refit(weight: mx.array, gram: mx.array, rounded: Rounded, dtype: mx.Dtype) -> Rounded:
    """With codes fixed, solve each group's scale and bias by least squares under H, in turn.

    A group moves only if it gains once `dtype` has rounded it, and later groups see it rounded.
    """
    grid = rounded.grid
    codes = grid.grouped(rounded.codes)
    _, groups, size = codes.shape
    error = mx.contiguous((weight - rounded.expand()).T)
    scales, biases = (list(mx.contiguous(a[..., 0].T)) for a in (grid.scales, grid.biases))
    for group in range(groups):
        span = slice(group * size, (group + 1) * size)
        pull, own = gram[span] @ error, mx.contiguous(codes[:, group].T).astype(mx.float32)
        ones_gram = gram[span, span].sum(0)
        mass = ones_gram.sum()
        # Centring the codes under H makes the scale's and the bias's equations independent.
        centre = ones_gram @ own / mass
        centred = own - centre
        spread = ((gram[span, span] @ centred) * centred).sum(0) + 1e-4 * mass
        tilt, lift = (pull * centred).sum(0), pull.sum(0)
        scale = held_as(scales[group] + tilt / spread, dtype)
        stretch = scale - scales[group]
        bias = held_as(biases[group] + lift / mass - stretch * centre, dtype)
        shift = bias - biases[group] + stretch * centre
        gains = stretch * (2 * tilt - stretch * spread) + shift * (2 * lift - shift * mass) > 0
        gains &= scale != 0
        scales[group] = mx.where(gains, scale, scales[group])
        biases[group] = mx.where(gains, bias, biases[group])
        error[span] -= (stretch * gains) * centred + shift * gains
        if group % _GROUPS_AT_ONCE == _GROUPS_AT_ONCE - 1:
            mx.eval(error, scales, biases)
    fitted = Grid(
        mx.stack(scales, axis=1)[..., None], mx.stack(biases, axis=1)[..., None], grid.bits
    )
    return Rounded(fitted, rounded.codes, rounded.offsets)
