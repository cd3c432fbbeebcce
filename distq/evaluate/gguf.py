"""Run a GGUF file in llama.cpp, on the tokens that the MLX checkpoints are scored on."""

import importlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from distq.errors import DistqError, first_line
from distq.sources.tokenizer import Tokenizer
from distq.tracing.streams import LOGITS_AT_ONCE, Batch

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_SAMPLED_TOKENS, _LEAST_ALIKE = 500, 0.9


@dataclass
class Gguf:
    """It stands in for a stream at the head. vocabulary: the source's, which may be padded."""

    model: Any
    windows: np.ndarray
    vocabulary: int
    window: int | None = None

    @staticmethod
    def load(name: str, windows: np.ndarray, vocabulary: int) -> "Gguf":
        length = windows.shape[1]
        model = _opened(name, n_ctx=length, n_batch=length, logits_all=True, n_gpu_layers=-1)
        return Gguf(model, windows, vocabulary)

    def position_runs(self, batch: Batch) -> list[slice]:
        step, length = max(1, LOGITS_AT_ONCE // self.vocabulary), len(self._inputs(batch[0]))
        return [slice(start, min(start + step, length)) for start in range(0, length, step)]

    def logits(self, batch: Batch, positions: slice) -> mx.array:
        (window,) = batch
        if window != self.window:
            self.model.reset()
            self.model.eval(self._inputs(window).tolist())
            self.window = window
        found = mx.array(self.model.scores[positions, : self.vocabulary])
        return mx.pad(found, [(0, 0), (0, self.vocabulary - found.shape[1])], constant_values=-1e4)

    def _inputs(self, window: int) -> np.ndarray:
        tokens = self.windows[window]
        return np.asarray(tokens[tokens >= 0][:-1])


def check(name: str, tokenizer: Tokenizer) -> None:
    """Refuse a file that llama.cpp cannot read, or whose tokens are not the source's."""
    model, step = _opened(name, vocab_only=True), max(1, tokenizer.vocab_size // _SAMPLED_TOKENS)
    tokens = range(0, tokenizer.vocab_size, step)
    alike = [
        token < model.n_vocab()
        and model.detokenize([token]).decode(errors="replace").strip()
        == tokenizer.decode([token]).strip()
        for token in tokens
    ]
    if np.mean(alike) < _LEAST_ALIKE:
        raise DistqError(
            f"{name} and the source have different tokenizers, so they do not compare. Give "
            "--source the model that it was made from."
        )


def size_bytes(name: str) -> int:
    """With its other shards, if it is one of several."""
    file = Path(name).expanduser()
    if not (shard := _SHARD.search(file.name)):
        return file.stat().st_size
    names = (_SHARD.sub(f"-{n + 1:05}-of-{shard[1]}.gguf", file.name) for n in range(int(shard[1])))
    return sum(file.with_name(one).stat().st_size for one in names)


def _opened(name: str, **options: Any) -> Any:
    if not (file := Path(name).expanduser()).is_file():
        raise DistqError(f"{name} does not exist. Give the path of a GGUF file on rank 0.")
    if importlib.util.find_spec("llama_cpp") is None:
        raise DistqError(f"{name} needs llama.cpp. Install it: pip install llama-cpp-python")
    try:
        return importlib.import_module("llama_cpp").Llama(str(file), verbose=False, **options)
    except ValueError as error:
        raise DistqError(
            f"llama.cpp cannot load {name}: {first_line(error)}. Download it again, or upgrade "
            "llama-cpp-python."
        ) from error
