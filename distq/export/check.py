"""What an exported function must give on real text, as nearly as its float type allows."""

from dataclasses import dataclass
from importlib import resources
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from distq.sources.tokenizer import Tokenizer

# The calls: tokens taken in, and the cache's capacity. None is a size that was traced.
CALLS = ((11, 16), (1, 16), (8, 32))
_LEAST_BOUND = 1e-5
_SLACK = 3  # two runs in one float type stray about equally far, but not in the same way
_TOO_COARSE = 0.1


@dataclass(frozen=True)
class Check:
    """exact: the model's log-probabilities in float32. noise: its KL from those in its own type."""

    tokens: mx.array
    exact: np.ndarray
    noise: float = 0

    @staticmethod
    def of(model: Any, tokenizer: Tokenizer) -> "Check":
        """Leaves the model in float32."""
        text = resources.files("distq").joinpath("calibration/passage.txt").read_text("utf-8")
        tokens = mx.array([tokenizer.encode(text)[: sum(count for count, _ in CALLS)]], mx.uint32)
        model.set_dtype(mx.float32)
        return Check(tokens, _log_softmax(model(tokens, cache=make_prompt_cache(model))))

    def allowing_for(self, model: Any) -> "Check":
        """This also evaluates the constants that a model keeps beside its weights."""
        mx.eval(model.parameters())
        noise = self._kl(model(self.tokens, cache=make_prompt_cache(model)))
        return Check(self.tokens, self.exact, noise)

    @property
    def is_too_coarse(self) -> bool:
        return not self.noise < _TOO_COARSE

    def require(self, logits: mx.array) -> None:
        if not (kl := self._kl(logits)) < (bound := _LEAST_BOUND + _SLACK * self.noise):
            raise ValueError(
                f"at other lengths its logits are off by a KL of {kl:.2g}, where rounding would "
                f"explain {bound:.2g}"
            )

    def _kl(self, logits: mx.array) -> float:
        return float((np.exp(self.exact) * (self.exact - _log_softmax(logits))).sum(-1).mean())


@np.errstate(all="ignore")
def _log_softmax(logits: mx.array) -> np.ndarray:
    values = np.array(logits.astype(mx.float32), np.float64)
    return np.asarray(values - np.logaddexp.reduce(values, -1, keepdims=True))
