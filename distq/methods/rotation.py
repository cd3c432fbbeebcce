"""Turn the residual stream, so that no channel stands out (QuaRot, arXiv:2404.00456).

With R orthogonal, a model whose layers write x R and read W R computes what it did before, once
each norm's gains have been moved into the layers that read it. Here R is a circular convolution
that shifts each frequency by a random phase. So it suits any width, costs an FFT instead of a
matmul, and keeps the mean of the channels, which a LayerNorm subtracts.
"""

import functools
import hashlib
from dataclasses import astuple, dataclass
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from distq.methods.rounding import WEIGHTS_AT_ONCE
from distq.methods.weights import Weights, in_groups, to_float32


@dataclass(frozen=True)
class Turn:
    """What becomes of one parameter.

    kind: its "columns" or its "rows" lie along the residual, or it is a norm's "gain" or "bias".
    norm, offset: the norm that it follows or belongs to, which multiplies by weight + offset.
    """

    kind: Literal["columns", "rows", "gain", "bias"]
    norm: str | None = None
    offset: float = 0.0


@dataclass(frozen=True)
class Rotation:
    """turns: by parameter."""

    seed: int
    turns: dict[str, Turn]

    def as_json(self) -> dict[str, Any]:
        return {"seed": self.seed, "turns": {name: [*astuple(t)] for name, t in self.turns.items()}}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Rotation":
        return Rotation(int(stored["seed"]), {n: Turn(*t) for n, t in stored["turns"].items()})

    def of(self, vectors: mx.array) -> mx.array:
        """vectors · R"""
        width = vectors.shape[-1]
        return mx.fft.irfft(mx.fft.rfft(vectors) * mx.array(_phases(self.seed, width)), width)

    def applied(self, arrays: Weights, norms: Weights) -> Weights:
        """Evaluated, and no larger than they were. norms: that they follow, still unturned."""
        return {
            name: self._turned(array, self.turns[name], norms) if name in self.turns else array
            for name, array in arrays.items()
        }

    def _turned(self, array: mx.array, turn: Turn, norms: Weights) -> mx.array:
        gain = to_float32(norms[f"{turn.norm}.weight"]) + turn.offset if turn.norm else 1
        if turn.kind == "gain":
            return mx.full(array.shape, 1 - turn.offset, array.dtype)
        if turn.kind == "bias":
            return self.of(to_float32(array) / gain)
        # Turned weights have no outliers, so float16 holds them, and finer than bfloat16 would.
        dtype = mx.float32 if array.dtype == mx.float32 or array.ndim == 1 else mx.float16
        along = array.swapaxes(-1, -2) if turn.kind == "rows" else array
        lines, runs = along.reshape(-1, along.shape[-1]), []
        for run in in_groups(len(lines), max(1, 2 * WEIGHTS_AT_ONCE // lines.shape[1])):
            runs.append(self.of(to_float32(lines[run.start : run.stop]) * gain).astype(dtype))
            mx.eval(runs[-1])
        whole = mx.concatenate(runs).reshape(along.shape)
        whole = mx.contiguous(whole.swapaxes(-1, -2)) if turn.kind == "rows" else whole
        mx.eval(whole)
        return whole


@functools.cache
def _phases(seed: int, width: int) -> np.ndarray:
    """From a hash, since a checkpoint records only the seed, and NumPy's generators may change."""
    draws = np.frombuffer(hashlib.shake_256(b"%d" % seed).digest(2 * (width // 2 + 1)), "<u2")
    phases = np.exp(2j * np.pi * draws / 2**16)
    phases[[0, -1]] = 1  # these two are real
    return np.asarray(phases, np.complex64)
