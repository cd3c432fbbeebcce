"""The size of a model's caches, from one lazy token."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from distq.tracing.network import Network
from distq.tracing.trees import arrays_of

_PROMPT_STEP = 2048  # the tokens that mlx-lm reads at once


@dataclass(frozen=True)
class Held:
    """fixed: bytes, as of a recurrence's state. Keys and values grow by `step` to `most`."""

    fixed: int
    per_token: float = 0
    step: int = 1
    most: int | None = None

    def bytes_at(self, context: int) -> int:
        """The bytes that the cache holds at this length of context."""
        tokens = -(-context // self.step) * self.step
        return self.fixed + int(self.per_token * min(tokens, self.most or tokens))

    def most_at(self, context: int) -> int:
        """The most that it may hold on the way there: it grows in steps, and by prompts."""
        tokens = min(context + self.step, (self.most or context) + _PROMPT_STEP)
        return self.fixed + int(self.per_token * tokens)


def held_by_caches(network: Network, dtypes: Mapping[str, mx.Dtype]) -> Iterator[Held]:
    caches = make_prompt_cache(network.model)
    with network.lending(
        {name: mx.zeros(shape, dtypes[name]) for name, shape in network.shapes.items()}
    ):
        network.model(mx.zeros((1, 1), mx.int32), cache=caches)
    return held_by(caches)


def held_by(caches: list[Any]) -> Iterator[Held]:
    """caches: after one token of one sequence."""
    for cache in caches:
        if inner := getattr(cache, "caches", None):
            yield from held_by(list(inner))
        elif isinstance(keys := getattr(cache, "keys", None), mx.array):
            most = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
            grown = keys.nbytes + cache.values.nbytes
            yield Held(0, grown / keys.shape[2], keys.shape[2], most)
        elif cache is not None:
            yield Held(sum(array.nbytes for array in arrays_of(list(vars(cache).values()))))
