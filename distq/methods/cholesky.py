"""Damp a Hessian, and factorise it as H = L Lᵀ by halves: only small panels need LAPACK.

A matrix here is (size, size), or (experts, size, size) for a stack that is handled as one.
"""

import functools
import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

MOST_GREAT_DIRECTIONS = 64
_DAMPING_TRIES = 8


@dataclass(frozen=True)
class Split:
    """The lower triangle of [[first, ·], [below, second]]."""

    first: "Triangle"
    below: mx.array
    second: "Triangle"

    @property
    def half(self) -> int:
        return self.below.shape[-1]


Triangle = mx.array | Split


@dataclass(frozen=True)
class Factors:
    """H[order][:, order] = L Lᵀ. order: by rising diag(H). inverse: L with its panels inverted."""

    hessian: mx.array
    order: mx.array
    lower: Triangle
    inverse: Triangle

    @functools.cached_property
    def importance(self) -> mx.array:
        """What a miss in each column costs once those rounded after it have made up for it."""
        return mx.take_along_axis(mx.square(_pivots(self.lower)), mx.argsort(self.order), -1)

    def solve(self, columns: mx.array) -> mx.array:
        """H⁻¹ · columns"""
        halfway = _forward(self.inverse, rows_at(columns, self.order))
        mx.eval(halfway)
        return rows_at(_backward(self.inverse, halfway), mx.argsort(self.order))


class _Indefinite(Exception):
    def __init__(self, which: mx.array) -> None:
        self.which = which


def flipped(matrix: mx.array) -> mx.array:
    return matrix.swapaxes(-1, -2)


def diagonal(matrix: mx.array) -> mx.array:
    return mx.diagonal(matrix, axis1=-2, axis2=-1)


def rows_at(matrix: mx.array, rows: mx.array) -> mx.array:
    """Each matrix's own choice of rows. Gathering whole rows is several times quicker on a CPU."""
    if matrix.ndim == 3:
        rows = rows + matrix.shape[1] * mx.arange(len(matrix), dtype=rows.dtype)[:, None]
    return mx.contiguous(matrix).flatten(0, -2)[rows]


def reorder(symmetric: mx.array, rows: mx.array, columns: mx.array) -> mx.array:
    """symmetric[rows][:, columns]"""
    return rows_at(flipped(rows_at(symmetric, columns)), rows)


def halves(matrix: Triangle, multiple: int) -> Split:
    """The first half is a multiple of so many columns, unless the matrix is split already."""
    if isinstance(matrix, Split):
        return matrix
    half = -(-matrix.shape[-1] // (2 * multiple)) * multiple
    return Split(matrix[..., :half, :half], matrix[..., half:, :half], matrix[..., half:, half:])


def damping_share(inputs: int, tokens: float | mx.array) -> float | mx.array:
    """Damping as a share of diag(H). It is the greater, the fewer tokens each input had."""
    return 8 * inputs / tokens + 0.01


def damping(diagonal: mx.array, tokens: float | mx.array) -> mx.array:
    """What to add to diag(H)."""
    share = damping_share(diagonal.shape[-1], tokens)
    # The flat part leads to plain rounding where a channel, or an expert, saw next to nothing.
    flat = (1e-4 + share * (8 / tokens) ** 2) * diagonal.mean(-1, keepdims=True) + 1e-20
    return share * diagonal + flat


def bulk_diagonal(hessian: mx.array) -> mx.array:
    """diag(H) without its few greatest directions, which even a little text shows well.

    In a rotated basis they are in every channel, and damping by them would drown the rest.
    """
    own = diagonal(hessian)
    size = own.shape[-1]
    if not (count := min(size // 16, MOST_GREAT_DIRECTIONS)):
        return own
    scales = mx.rsqrt(own + 1e-30)[..., None]
    probes = scales * mx.random.normal((size, count), key=mx.random.key(0))
    seen = hessian @ probes
    try:
        small = flipped(probes) @ seen
        core = factorise(plus_diagonal(small, damping(diagonal(small), math.inf)))
    except FloatingPointError:
        return own  # H itself will fail too, and that is reported
    return mx.maximum(own - (seen * flipped(core.solve(flipped(seen)))).sum(-1), 0.01 * own)


def plus_diagonal(matrix: mx.array, added: mx.array) -> mx.array:
    """The matrix may be wider than it is high."""
    return matrix + mx.eye(matrix.shape[-2], matrix.shape[-1]) * added[..., None]


def factorise(hessian: mx.array) -> Factors:
    """Factorise a damped H, damping it further if it proves not to be positive definite."""
    if not mx.isfinite(hessian.sum()):
        raise FloatingPointError("its input statistics are not finite")
    order, failures = mx.argsort(diagonal(hessian)), mx.zeros((*hessian.shape[:-2], 1))
    while failures.max() < _DAMPING_TRIES:
        try:
            return Factors(hessian, order, *_cholesky(_ordered(hessian, order)))
        except _Indefinite as error:
            which = error.which[..., None]
            hessian = plus_diagonal(hessian, mx.abs(diagonal(hessian)) * 0.01 * 4**failures * which)
            failures += which
    raise FloatingPointError("its input statistics cannot be factorised")


def widest_panel(of_a_stack: bool) -> int:
    """A wide one spares waits for the device. A stack shares those, and so spares the host."""
    return 256 if of_a_stack else 512


def _ordered(hessian: mx.array, order: mx.array) -> Triangle:
    """In quarters, so that there is never a whole copy."""
    if order.shape[-1] <= widest_panel(hessian.ndim == 3):
        return reorder(hessian, order, order)
    half = -(-order.shape[-1] // 32) * 16
    first, second = order[..., :half], order[..., half:]
    columns = mx.contiguous(flipped(rows_at(hessian, first)))
    left = rows_at(columns, first), rows_at(columns, second)
    del columns
    mx.eval(left)
    return Split(*left, reorder(hessian, second, second))


def _cholesky(matrix: Triangle) -> tuple[Triangle, Triangle]:
    """L, and L with its panels inverted."""
    if isinstance(matrix, mx.array) and matrix.shape[-1] <= widest_panel(matrix.ndim == 3):
        return _panel(matrix)
    split = halves(matrix, 16)
    first, first_inverse = _cholesky(split.first)
    below = flipped(_forward(first_inverse, flipped(split.below)))
    assert isinstance(split.second, mx.array)
    rest = mx.addmm(split.second, below, flipped(below), alpha=-1)
    del matrix, split
    second, second_inverse = _cholesky(rest)
    return Split(first, below, second), Split(first_inverse, below, second_inverse)


def _panel(matrix: mx.array) -> tuple[mx.array, mx.array]:
    """A failed Cholesky returns garbage without raising, so check that it rebuilds diag(H)."""
    mx.eval(matrix)
    lower = mx.linalg.cholesky(matrix, stream=mx.cpu)
    mx.eval(lower)
    ours, theirs = np.asarray(lower), np.asarray(matrix)  # here they are, which spares a wait
    with np.errstate(all="ignore"):
        rebuilt = np.einsum("...ij,...ij->...i", ours, ours) / theirs.diagonal(0, -2, -1)
        sound = ((abs(rebuilt - 1) < 1e-2) & (ours.diagonal(0, -2, -1) > 0)).all(-1)
    if not sound.all():
        raise _Indefinite(mx.array((~sound).tolist()))
    return lower, mx.linalg.tri_inv(lower, stream=mx.cpu)


def _pivots(lower: Triangle) -> mx.array:
    if isinstance(lower, Split):
        return mx.concatenate([_pivots(lower.first), _pivots(lower.second)], axis=-1)
    return diagonal(lower)


def _forward(inverse: Triangle, columns: mx.array) -> mx.array:
    """L⁻¹ · columns"""
    if isinstance(inverse, mx.array):
        return inverse @ columns
    top = _forward(inverse.first, columns[..., : inverse.half, :])
    rest = mx.addmm(columns[..., inverse.half :, :], inverse.below, top, alpha=-1)
    return mx.concatenate([top, _forward(inverse.second, rest)], axis=-2)


def _backward(inverse: Triangle, columns: mx.array) -> mx.array:
    """L⁻ᵀ · columns"""
    if isinstance(inverse, mx.array):
        return flipped(inverse) @ columns
    bottom = _backward(inverse.second, columns[..., inverse.half :, :])
    rest = mx.addmm(columns[..., : inverse.half, :], flipped(inverse.below), bottom, alpha=-1)
    return mx.concatenate([_backward(inverse.first, rest), bottom], axis=-2)
