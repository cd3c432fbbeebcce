"""Recognise calibration text later, without storing it, so that `verify` never scores it.

A mark is the hash of a short run of tokens. Each window leaves one every `_STRIDE` tokens.
Those miss short records, and take a chat template's own words for a repeat, so each record
also leaves the hash of its text.
"""

import base64
import hashlib
from collections.abc import Collection

import numpy as np

_RUN, _STRIDE = 16, 64
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HAS_RECORDS = 1  # a mark that says that records are marked


def mark(windows: np.ndarray, records: Collection[int] = ()) -> str:
    """windows: (count, length). records: the `record_mark` of each record in them."""
    # The first tokens are skipped: a BOS, or a word that the window's edge cut.
    hashes = [_hashes(window[2:])[::_STRIDE] for window in windows]
    whole = np.array([_HAS_RECORDS, *records] if records else [], "<u8")
    marks = np.unique(np.concatenate([whole, *hashes]))
    return base64.b64encode(marks.astype("<u8").tobytes()).decode()


def joined(*marks: str) -> str:
    every = np.frombuffer(b"".join(map(base64.b64decode, marks)), "<u8")
    return base64.b64encode(np.unique(every).tobytes()).decode()


def record_mark(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class Marks:
    """The calibration text that `marks` stands for."""

    def __init__(self, marks: str) -> None:
        self._marks = set(np.frombuffer(base64.b64decode(marks), "<u8").tolist())
        self.has_records = _HAS_RECORDS in self._marks

    def holds(self, record: int) -> bool:
        return record in self._marks

    def seen(self, tokens: np.ndarray) -> np.ndarray:
        """Which tokens may have been in a marked window: (len(tokens),) bool."""
        covered = np.zeros(len(tokens), bool)
        for start, run in enumerate(_hashes(tokens).tolist() if self._marks else ()):
            if run in self._marks:
                covered[max(0, start - _STRIDE) : start + _STRIDE + _RUN] = True
        return covered


def _hashes(tokens: np.ndarray) -> np.ndarray:
    count = max(0, len(tokens) - _RUN + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(_RUN):
        hashes = (hashes + tokens[offset : offset + count].astype(np.uint64)) * _MULTIPLIER
    return hashes
