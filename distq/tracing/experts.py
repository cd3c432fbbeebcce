"""Run a layer of experts one expert at a time, so that they are never all in memory."""

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from distq.tracing.linear import linear
from distq.tracing.pieces import frozen_linear


@dataclass(frozen=True)
class Experts:
    """A stack of matrices, each of which is made in float32 when it is asked for."""

    shape: tuple[int, ...]
    matrix: Callable[[int], mx.array]


Loaded = Mapping[str, mx.array | Experts]  # a part's weights by name, ready to run


def expert_path(stack: str, expert: int) -> str:
    """Where a single expert goes by, as if it were a linear."""
    return f"{stack}.{expert}"


def by_expert(x: mx.array, routes: mx.array) -> tuple[dict[int, mx.array], np.ndarray]:
    """Each expert's inputs (tokens, inputs), and which of the flattened routes those are."""
    chosen = np.asarray(routes).reshape(-1)
    order = np.argsort(chosen, kind="stable")
    experts, starts = np.unique(chosen[order], return_index=True)
    rows = mx.broadcast_to(x[..., 0, :], (*routes.shape, x.shape[-1])).reshape(len(order), -1)
    parts = mx.split(rows[mx.array(order)], starts[1:].tolist())
    return dict(zip(experts.tolist(), parts, strict=True)), order


def run_experts(
    experts: Experts,
    tuned: Callable[[int], mx.array | None],
    x: mx.array,
    routes: mx.array,
    only: Container[int] | None,
) -> mx.array:
    """x: (..., 1, inputs). Experts outside `only` give zeros; `tuned` ones carry gradients."""
    inputs, order = by_expert(x, routes)
    outputs = []
    for expert, rows in inputs.items():
        if only is not None and expert not in only:
            outputs.append(mx.zeros((len(rows), experts.shape[1])))
        elif (weight := tuned(expert)) is not None:
            outputs.append(linear(rows, weight))
        else:
            outputs.append(frozen_linear(functools.partial(experts.matrix, expert), rows))
    return mx.concatenate(outputs)[mx.array(np.argsort(order))].reshape(*routes.shape, 1, -1)
