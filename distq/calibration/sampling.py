"""Draw pieces of text evenly from a whole source, in one pass and in bounded memory.

A record is one piece, or several if it is long. Each piece has a random key, which depends only on
the seed and its place among the records, and the pieces with the least keys are kept. A record's
size bounds its pieces, so most records of a large file are passed over without being parsed.
"""

import hashlib
import heapq
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from distq.calibration import overlap, shapes, windows
from distq.calibration.records import Record
from distq.calibration.shapes import Chat, Unusable
from distq.calibration.template import Template
from distq.errors import DistqError

_CHARACTERS_PER_TOKEN = 16  # about four times what text needs
_LEAST_ROOM = 2**21
_CHECKED_CHARACTERS = 2**24  # up to here every record is parsed, drawn or not
_LONGEST_MARKED = 2**16  # of a longer record, verify may still score the parts that were not drawn
_LAST_BREAK = re.compile(r".*([\s<\[])", re.DOTALL)  # brackets open special tokens
_REACH, _AROUND = 64, 1024  # characters


@dataclass(frozen=True, slots=True)
class Piece:
    """record: its number in the source. mark: see `overlap`.

    around: the text before and after it, which may show that its edges were calibrated on.
    """

    text: str
    record: int
    is_whole: bool
    is_chat: bool = False
    mark: int | None = None
    around: tuple[str, str] = ("", "")


class Sample:
    """Enough pieces for `count` windows of `length` tokens, if the source has them."""

    def __init__(self, count: int, length: int, seed: tuple[int, int], template: Template) -> None:
        self.room = max(_LEAST_ROOM, _CHARACTERS_PER_TOKEN * count * length)
        self.records = self.examined = 0
        self.skipped: dict[str, tuple[int, str]] = {}  # by reason: how many, and the first
        self._piece_size = windows.CHARACTERS_PER_TOKEN * length
        self._salt, self._template = b"%d %d" % seed, template
        self._kept: list[tuple[int, int, int, Piece]] = []  # a heap, the greatest key first
        self._held = self._passed = 0
        self._bar = 2**64  # a piece with a greater key would not be kept

    def pieces(self) -> list[Piece]:
        """In a random order."""
        return [entry[-1] for entry in sorted(self._kept, reverse=True)]

    def add_text(self, chunks: Iterable[str]) -> None:
        """A plain text file, as one record of any length."""
        self.records += 1
        self.examined += 1
        self._offer(windows.passages(chunks, self._piece_size), False, None)

    def add_records(self, records: Iterable[Record], field: str | None) -> None:
        for record in records:
            self.records += 1
            self._passed += record.size
            keys = [self._key(part) for part in range(record.size // self._piece_size + 1)]
            if min(keys) < self._bar or self._passed < _CHECKED_CHARACTERS:
                self.examined += 1
                try:
                    self._add(shapes.understand(record.load(), field, record.where), keys, record)
                except Unusable as reason:
                    count, first = self.skipped.get(str(reason), (0, record.where))
                    self.skipped[str(reason)] = count + 1, first

    def _add(self, content: str | Chat, keys: list[int], record: Record) -> None:
        count = len(content) // self._piece_size + 1
        if min(keys[:count]) >= self._bar:
            return
        is_chat = isinstance(content, Chat)
        text = self._template.render(content) if isinstance(content, Chat) else content
        try:
            mark = overlap.record_mark(text)
        except UnicodeEncodeError as error:
            raise DistqError(
                f"{record.where}: {text[error.start]!a} is half of a character. "
                "Mend or remove the record."
            ) from error
        marked = mark if len(text) <= _LONGEST_MARKED else None
        cuts = [0, *(_cut(text, len(text) * n // count) for n in range(1, count)), None]
        self._offer((text[start:stop] for start, stop in itertools.pairwise(cuts)), is_chat, marked)

    def _offer(self, parts: Iterable[str], is_chat: bool, mark: int | None) -> None:
        """The pieces of the current record, in order."""
        before = ""
        for part, (text, after) in enumerate(itertools.pairwise(itertools.chain(parts, [""]))):
            if (key := self._key(part)) < self._bar and not text.isspace():
                if (is_whole := not (before or after)) and mark is None:
                    mark = overlap.record_mark(text)
                around = before[-_AROUND:], after[:_AROUND]
                self._keep(key, part, Piece(text, self.records, is_whole, is_chat, mark, around))
            before = text

    def _key(self, part: int) -> int:
        place = b"%b %d %d" % (self._salt, self.records, part)
        return int.from_bytes(hashlib.blake2b(place, digest_size=8).digest())

    def _keep(self, key: int, part: int, piece: Piece) -> None:
        heapq.heappush(self._kept, (-key, piece.record, part, piece))
        self._held += _cost(piece)
        while self._held - _cost(self._kept[0][-1]) >= self.room:
            self._held -= _cost(heapq.heappop(self._kept)[-1])
        if self._held >= self.room:
            self._bar = -self._kept[0][0]


def _cost(piece: Piece) -> int:
    return len(piece.text) + _CHARACTERS_PER_TOKEN  # the token that ends it


def _cut(text: str, position: int) -> int:
    """The nearest place before `position` that is inside neither a word nor a special token."""
    match = _LAST_BREAK.match(text, max(0, position - _REACH), position + 1)
    return match.start(1) if match else position
