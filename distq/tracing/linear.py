"""x · Wᵀ. MLX's own gradient of W comes out transposed, and regrouping that costs a slow copy."""

from typing import cast

import mlx.core as mx

from distq.backend.compute import product


@mx.custom_function
def _linear(x: mx.array, weight: mx.array) -> mx.array:
    return product(x, weight.T)


@_linear.vjp
def _(
    primals: tuple[mx.array, mx.array], pull: mx.array, _output: mx.array
) -> tuple[mx.array, ...]:
    x, weight = primals
    of_weight = product(pull.reshape(-1, len(weight)).T, x.reshape(-1, x.shape[-1]))
    return product(pull, weight).astype(x.dtype), of_weight.astype(weight.dtype)


def linear(x: mx.array, weight: mx.array) -> mx.array:
    return cast(mx.array, _linear(x, weight))
