"""What stock mlx-lm, or else mlx-vlm, makes of a checkpoint: the judge of the sweep."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from distq.sources.loaders import needs_mlx_vlm
from tests import tiny

WINDOW = 32
_NEVER = -1e4  # stands for a logit of minus infinity, so that differences stay finite


def load(folder: Path) -> tuple[nn.Module, TokenizerWrapper]:
    """In float32, the one type in which MLX runs unquantized experts on a CPU."""
    if needs_mlx_vlm(json.loads((folder / "config.json").read_text())):
        from mlx_vlm.utils import load_model

        model, tokenizer = load_model(folder).language_model, mlx_lm.utils.load_tokenizer(folder)
    else:
        model, tokenizer = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return model, tokenizer


def unseen_windows(tokenizer: TokenizerWrapper, count: int) -> np.ndarray:
    """(count, WINDOW) tokens of a text that no job calibrates on."""
    tokens = tokenizer.encode(tiny.prose(count * WINDOW, seed=1))
    return np.array(tokens[: count * WINDOW], np.int32).reshape(count, WINDOW)


def predict(model: nn.Module, windows: np.ndarray) -> np.ndarray:
    """Log-probabilities, (windows, length, vocabulary).

    With a cache, as in generation, because some blocks share keys and values only through it.
    """
    rows = [model(mx.array(row)[None], cache=make_prompt_cache(model)) for row in windows]
    rows = [getattr(row, "logits", row) for row in rows]
    logits = np.maximum(np.array(mx.concatenate(rows).astype(mx.float32)), _NEVER)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def mean_kl(source: np.ndarray, other: np.ndarray) -> float:
    """KL(source ‖ other) in nats a token."""
    return float((np.exp(source) * (source - other)).sum(-1).mean())


def typical_change(source: np.ndarray, other: np.ndarray) -> float:
    """The root mean square change in a token's log-probability, weighted by its probability."""
    return float(np.sqrt((np.exp(source) * np.square(source - other)).sum(-1).mean()))
