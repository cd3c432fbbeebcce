"""The output Fisher: how much an error at a layer's output changes the model's predictions.

With g the gradient there of the log-likelihood of a token sampled from the model, an error δ
costs about ½ δᵀ G δ in KL, where G = E[g gᵀ] (GuidedQuant, arXiv:2505.07004). G is kept as
tiles on its diagonal, (tiles, size, size), so that it stays small for wide layers.

G also lets later rows make up for earlier rows' errors, as H does for columns (YAQA,
Tseng et al., 2025). Here that is done a chunk of rows at a time.
"""

import itertools

import mlx.core as mx

from distq.methods.cholesky import diagonal, flipped, reorder
from distq.methods.grid import Rounded

_GREATEST_TILE = 1024
_GREATEST_TRUST, _TEMPERING = 0.85, 0.7


def tile_size(rows: int) -> int:
    return max(size for size in range(1, _GREATEST_TILE + 1) if rows % size == 0)


def tile_products(gradients: mx.array) -> mx.array:
    """One window's share of G. gradients: (tokens, rows)."""
    # A few tokens have huge gradients: at `v_proj`, the first has more than all others together.
    # Tempering them keeps the estimate from resting on those.
    sizes = mx.square(gradients).sum(-1, keepdims=True) + 1e-30
    tempered = gradients * sizes ** (-_TEMPERING / 2)
    tiles = _tiled(tempered, tile_size(gradients.shape[1]))
    return tiles.swapaxes(1, 2) @ tiles


def from_halves(first: mx.array, second: mx.array) -> mx.array:
    """G from two halves of the windows, with a mean diagonal of 1.

    Correlations are kept as far as the halves agree on them.
    """
    identity = mx.eye(first.shape[-1])
    powers = diagonal(first + second)
    unit = powers.mean() + 1e-30
    powers = powers / unit + 1e-3
    spread = mx.sqrt(powers[:, :, None] * powers[:, None, :])
    one, other = (half / unit / spread * (1 - identity) for half in (first, second))
    trust = mx.clip(4 * (one * other).sum() / (mx.square(one + other).sum() + 1e-30), 0, 1)
    return (_GREATEST_TRUST * trust * (one + other) + identity) * spread


def weigh(errors: mx.array, fisher: mx.array) -> mx.array:
    """errors · G. errors: (tokens, rows)."""
    return (_tiled(errors, fisher.shape[-1]) @ fisher).swapaxes(0, 1).reshape(errors.shape)


def _factorise(fisher: mx.array, weight: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """By tile: its order of rows, costliest first, and in that order their power and G = U Uᵀ."""
    power = mx.square(weight.astype(mx.float32)).mean(1).reshape(fisher.shape[:2])
    backwards = mx.argsort(diagonal(fisher) * power)
    reordered = reorder(fisher, backwards, backwards)
    mx.eval(reordered)
    lower = mx.linalg.cholesky(reordered, stream=mx.cpu)
    mx.eval(lower)
    order = backwards[:, ::-1]
    return order, mx.take_along_axis(power, order, 1), mx.contiguous(lower[:, ::-1, ::-1])


def share_left(fisher: mx.array, weight: mx.array) -> mx.array:
    """How much of a layer's cost remains once its rows make up for one another."""
    order, power, upper = _factorise(fisher, weight)
    whole = (mx.take_along_axis(diagonal(fisher), order, 1) * power).sum()
    return (mx.square(diagonal(upper)) * power).sum() / (whole + 1e-30)


class RowFeedback:
    """Gives a weight's rows in chunks, each adjusted to cancel the errors of those before.

    The experts of a stack share G, and so are taken side by side.
    """

    def __init__(self, weight: mx.array, fisher: mx.array | None, chunks: int) -> None:
        self._experts = weight.shape[:-2]
        self._weight = weight = _side_by_side(weight)
        coupled = fisher is not None and fisher.shape[-1] >= chunks
        size = fisher.shape[-1] if fisher is not None and coupled else len(weight)
        self._edges = [size * chunk // chunks for chunk in range(chunks + 1)]
        self._order = mx.arange(len(weight))[None]
        self._links: dict[int, mx.array] = {}  # how earlier rows' errors move a chunk's aims
        if fisher is not None and coupled:
            order, _, upper = _factorise(fisher, weight)
            self._order = order + size * mx.arange(len(fisher), dtype=order.dtype)[:, None]
            for start, stop in itertools.pairwise(self._edges[1:]):
                corner = mx.contiguous(upper[:, start:stop, start:stop])
                mx.eval(corner)
                inverse = mx.linalg.tri_inv(corner, upper=True, stream=mx.cpu)
                self._links[start] = flipped(inverse) @ flipped(upper[:, :start, start:stop])
            mx.eval(self._links)
        self._rows: list[mx.array] = []
        self._settled: list[Rounded] = []
        self._errors: list[mx.array] = []

    def next_aims(self) -> mx.array:
        """(rows in the chunk, inputs), or a stack of those."""
        start, stop = self._edges[len(self._rows) : len(self._rows) + 2]
        self._rows.append(self._order[:, start:stop])
        aims = self._weight[self._rows[-1]]
        if start in self._links:
            aims = aims + self._links[start] @ mx.concatenate(self._errors, axis=1)
        aims = aims.flatten(0, 1)
        return mx.unflatten(aims, 1, (*self._experts, -1)).swapaxes(0, 1) if self._experts else aims

    def settle(self, rounded: Rounded) -> None:
        """Note how the last chunk was rounded."""
        self._settled.append(rounded)
        if self._links:
            wanted = self._weight[self._rows[-1]]
            self._errors.append(wanted - _side_by_side(rounded.expand()).reshape(wanted.shape))

    def result(self) -> Rounded:
        handed_out = mx.concatenate([rows.reshape(-1) for rows in self._rows])
        return Rounded.join(self._settled, len(self._experts)).rows(mx.argsort(handed_out))


def _side_by_side(weight: mx.array) -> mx.array:
    return weight.swapaxes(0, 1).flatten(1) if weight.ndim == 3 else weight


def _tiled(matrix: mx.array, size: int) -> mx.array:
    """(tokens, rows) to (tiles, tokens, size)"""
    return matrix.reshape(len(matrix), -1, size).swapaxes(0, 1)
