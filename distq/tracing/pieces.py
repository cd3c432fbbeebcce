"""Run the operations whose memory outgrows their inputs in pieces, with the same result.

Attention holds heads × length² scores, and a gated-delta layer a state for each token. A piece is
evaluated at once, outside the graph, and is computed again for its gradient.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models import gated_delta

from distq.backend.compute import detached

Function = Callable[..., Sequence[mx.array]]

# Each piece of a recurrence leaves one state behind, and each step's graph takes memory too.
_LEAST_STEPS, _MOST_STEPS = 16, 64


@contextlib.contextmanager
def of_at_most(size: int | None) -> Iterator[None]:
    """size: bytes of scores or states in one piece, as far as they can be split. None: all."""
    stand_ins = (
        (mx.fast, "scaled_dot_product_attention", _attention),
        (gated_delta, "gated_delta_ops", _recurrence),
    )
    with contextlib.ExitStack() as restore:
        for owner, name, stand_in in stand_ins if size is not None else ():
            whole = getattr(owner, name)
            restore.callback(setattr, owner, name, whole)
            setattr(owner, name, functools.partial(stand_in, whole, size or 0))
        yield


def frozen(
    product: Callable[[mx.array, mx.array], mx.array],
    weight: Callable[[], mx.array],
    rows: mx.array,
) -> mx.array:
    """rows · Wᵀ. The graph does not keep W: the backward pass fetches it again."""

    def outside_the_graph(left: mx.array, right: mx.array) -> mx.array:
        result = product(detached(left), right)
        mx.eval(result)
        return result

    @mx.custom_function
    def linear(rows: mx.array) -> mx.array:
        return outside_the_graph(rows, weight().swapaxes(-1, -2))

    @linear.vjp
    def _(_rows: mx.array, pull: mx.array, _output: mx.array) -> mx.array:
        return outside_the_graph(pull, weight())

    return linear(rows)  # type: ignore[return-value]


def _attention(
    whole: Callable[..., mx.array], size: int, q: mx.array, k: mx.array, v: mx.array, **options: Any
) -> mx.array:
    """By heads, which are independent. q: (batch, heads, length, width)."""
    heads, sharing = q.shape[1], q.shape[1] // k.shape[1]
    fit = max(1, size // (4 * q.shape[0] * q.shape[2] * k.shape[2]))
    if fit >= heads:
        return whole(q, k, v, **options)
    step = max(n for n in range(1, fit + 1) if n % sharing == 0 or sharing % n == 0)
    # A mask or sinks may differ by head, and may carry a gradient.
    extras = {name: value for name, value in options.items() if isinstance(value, mx.array)}

    def attend(q: mx.array, k: mx.array, v: mx.array, *given: mx.array) -> list[mx.array]:
        return [whole(q, k, v, **options | dict(zip(extras, given, strict=True)))]

    outputs = []
    for start in range(0, heads, step):
        own = slice(start, start + step)
        keys = slice(start // sharing, (start + step - 1) // sharing + 1)
        given = [
            a[own] if name == "sinks" else a[..., own, :, :] if a.shape[-3:-2] == (heads,) else a
            for name, a in extras.items()
        ]
        outputs += _recomputed(attend, q[:, own], k[:, keys], v[:, keys], *given)
    return mx.concatenate(outputs, axis=1)


def _recurrence(whole: Function, size: int, *given: Any) -> Sequence[mx.array]:
    """By runs of tokens. given: five arrays of (batch, length, …), the state, and a mask."""
    *by_token, state, mask = given
    step, length = min(max(_LEAST_STEPS, size // state.nbytes), _MOST_STEPS), by_token[0].shape[1]
    if step >= length or mask is not None:
        return whole(*given)
    outputs = []
    for start in range(0, length, step):
        output, state = _recomputed(whole, *(a[:, start : start + step] for a in by_token), state)
        outputs.append(output)
    return mx.concatenate(outputs, axis=1), state


def _recomputed(function: Function, *arrays: mx.array) -> list[mx.array]:
    def listed(*arrays: mx.array) -> list[mx.array]:
        return list(function(*arrays))

    @mx.custom_function
    def piece(*arrays: mx.array) -> list[mx.array]:
        return list(map(detached, listed(*map(detached, arrays))))

    @piece.vjp
    def _(primals: Sequence[mx.array], pulls: Any, _outputs: Any) -> list[mx.array]:
        pulls = [pulls] if isinstance(pulls, mx.array) else pulls
        _, gradients = mx.vjp(listed, list(map(detached, primals)), list(map(detached, pulls)))
        mx.eval(gradients)
        return list(map(detached, gradients))

    return piece(*arrays)  # type: ignore[return-value]
