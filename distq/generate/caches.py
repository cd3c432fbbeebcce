"""A model's KV cache together with the tokens in it, so that a later prompt can reuse them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models import cache as stock

from distq.errors import DistqError
from distq.settings.generate import Request

UNKNOWN = -1  # stands for a token of a cache file that does not record its tokens
_KEPT_AT_START = 4


@dataclass
class Cache:
    """layers: mlx-lm's caches. form: the settings that shaped them."""

    model: Any
    form: tuple[int | None, ...]
    layers: list[Any]
    tokens: list[int] = field(default_factory=list)

    @classmethod
    def empty(cls, model: Any, request: Request) -> "Cache":
        return cls(model, form_of(request), _new_layers(model, request.max_kv_size))

    def shared_with(self, tokens: Sequence[int]) -> int:
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(tokens)))

    def keep_shared(self, tokens: Sequence[int], request: Request) -> None:
        """Drop whatever is not a prefix of `tokens`; all of it, if the layers cannot go back."""
        shared = self.shared_with(tokens)
        if shared == len(self.tokens):
            return
        # A new cache would not be quantized yet, and would give other answers.
        too_early = shared < request.quantized_kv_start and hasattr(self.layers[0], "bits")
        if can_go_back(self.layers) and (UNKNOWN in tokens or not too_early):
            self.cut_to(self.tokens[:shared])
        elif UNKNOWN in tokens:
            raise DistqError(
                "This model's cache cannot be rewound after it is saved. Pass --max-tokens 0."
            )
        else:
            self.layers, self.tokens = _new_layers(self.model, request.max_kv_size), []

    def cut_to(self, tokens: list[int]) -> None:
        for layer in self.layers:
            layer.trim(length(layer) - len(tokens))
        self.tokens = tokens

    def fill(self, tokens: Sequence[int], request: Request) -> Iterator[int]:
        """Take in the rest of `tokens`, a chunk at a time. Yields how many are held."""
        for start in range(len(self.tokens), len(tokens), request.prefill_step_size):
            chunk = tokens[start : start + request.prefill_step_size]
            self.model(mx.array([chunk]), cache=self.layers)
            maybe_quantize_kv_cache(self.layers, **quantizing(request))
            mx.eval([layer.state for layer in self.layers])
            mx.clear_cache()
            self.tokens += chunk
            yield len(self.tokens)


def form_of(request: Request) -> tuple[int | None, ...]:
    return (request.max_kv_size, *quantizing(request).values())


def quantizing(request: Request) -> dict[str, Any]:
    names = ("kv_bits", "kv_group_size", "quantized_kv_start")
    return {name: getattr(request, name) for name in names}


def length(layer: Any) -> int:
    """Tokens that have passed through a layer's cache. Recurrent layers do not count them."""
    if isinstance(layer, stock.CacheList):
        return max(map(length, layer.caches))
    return int(getattr(layer, "offset", 0))


def can_go_back(layers: list[Any]) -> bool:
    lost_start = any(getattr(layer, "start_position", 0) for layer in layers)
    return stock.can_trim_prompt_cache(layers) and not lost_start


def probe(model: Any) -> list[Any]:
    """The layers' caches after one token, for their shapes. Nothing is evaluated."""
    layers: list[Any] = stock.make_prompt_cache(model)
    model(mx.array([[0]]), cache=layers)
    return layers


def check_quantizable(cache: Cache, request: Request) -> None:
    if any(isinstance(layer, stock.RotatingKVCache) for layer in cache.layers):
        raise DistqError("A sliding window's cache cannot be quantized. Drop --kv-bits.")
    layers = [layer for layer in probe(cache.model) if hasattr(layer, "to_quantized")]
    if not layers:
        raise DistqError("This model has no KV cache that can be quantized. Drop --kv-bits.")
    for width in (array.shape[-1] for layer in layers for array in (layer.keys, layer.values)):
        if width % request.kv_group_size:
            raise DistqError(
                f"--kv-group-size {request.kv_group_size} does not divide this model's heads, "
                f"which are {width} wide. Give one that does, or drop --kv-bits."
            )


def check_draftable(cache: Cache, total: int) -> None:
    """Rejected drafts are taken out of the cache again. mlx-lm goes wrong silently if not."""
    windows = (getattr(layer, "max_size", None) for layer in cache.layers)
    window = min(filter(None, windows), default=None)
    if window is not None and total >= window:
        raise DistqError(
            f"Drafts cannot be taken back once a cache of {window:,} tokens is full, and this "
            f"answer may need {total:,}. Lower --max-tokens, or drop --draft-model."
        )
    if not can_go_back(cache.layers) or len(cache.layers) != len(cache.model.layers):
        raise DistqError("This model's cache cannot take drafts back. Drop --draft-model.")


def _new_layers(model: Any, most: int | None) -> list[Any]:
    layers: list[Any] = stock.make_prompt_cache(model)
    if most is None:
        return layers
    # mlx-lm ignores the limit for any model that makes its own cache, as most now do.
    if not any(type(layer) is stock.KVCache for layer in layers):
        raise DistqError("This model has no KV cache that can be limited. Drop --max-kv-size.")
    return [
        stock.RotatingKVCache(most, _KEPT_AT_START) if type(layer) is stock.KVCache else layer
        for layer in layers
    ]
