"""JSON Lines and JSON, a record at a time, whichever of the two the file's name says."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from distq.calibration import files, records
from distq.calibration.records import Record
from distq.errors import DistqError

_BLANK = " \t\ufeff\xa0"  # files that were joined have marks inside
_TOKEN = re.compile(rf"[^\n{_BLANK}]")
_LONGEST_LITERAL = 16  # an error this near the end of what has been read may be no error


def read_lines(path: Path, field: str | None) -> Iterator[Record]:
    """Lines stay unparsed until they are wanted, unless they are plainly not whole objects."""
    if _is_laid_out(path):
        yield from read_values(path, field)
        return
    place = f"{path}, line"
    for number, line in enumerate(records.lines(path), 1):
        if line := line.strip(_BLANK):
            record = Record(place, number, len(line), line, True)
            if line[0] != "{" or line[-1] != "}":
                record.load()
            yield record


def _is_laid_out(path: Path) -> bool:
    cursor = _Cursor(path)
    return cursor.peek() == "[" or re.match(r"\{\s*\n", cursor.ahead(80)) is not None


def read_values(path: Path, field: str | None) -> Iterator[Record]:
    """An array's items, values one after another, or the one array inside a lone object."""
    cursor = _Cursor(path)
    first = True
    while token := cursor.peek():
        if token == "[":
            yield from _items(cursor)
        else:
            record = cursor.value()
            if first and not cursor.peek() and (inner := _wrapped(record.content, field)):
                yield from (records.row(f"{path}, record", *item) for item in enumerate(inner, 1))
            else:
                yield record
        first = False


def _wrapped(value: object, field: str | None) -> list[object]:
    if not isinstance(value, dict) or records.has_shape(value, field):
        return []
    arrays = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return arrays[0] if len(arrays) == 1 else []


def _items(cursor: "_Cursor") -> Iterator[Record]:
    cursor.skip()
    while cursor.peek() != "]":
        yield cursor.value()
        if cursor.peek() == ",":
            cursor.skip()
        elif cursor.peek() != "]":
            cause = "a comma or ] is missing" if cursor.peek() else "the file is cut short"
            raise DistqError(f"{cursor.where()}: not valid JSON ({cause}). Mend the file.")
    cursor.skip()


class _Cursor:
    """A place in a file, of which little more than one value is in memory."""

    def __init__(self, path: Path) -> None:
        self._pieces, self._place = files.read_text(path), f"{path}, line"
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def where(self, position: int = 0) -> str:
        line = self._line + self._text.count("\n", self._at, position)
        return f"{self._place} {line}"

    def peek(self) -> str:
        """Go to the next character that is not blank. It is empty at the file's end."""
        while (match := _TOKEN.search(self._text, self._at)) is None:
            self._go(len(self._text))
            if not self._read_on():
                return ""
        self._go(match.start())
        return match[0]

    def ahead(self, count: int) -> str:
        while len(self._text) - self._at < count and self._read_on():
            pass
        return self._text[self._at : self._at + count]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Record:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise records.too_deep(self.where()) from None
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - _LONGEST_LITERAL
                if not ((near_end or "Unterminated" in error.msg) and self._read_on()):
                    raise records.not_json(self.where(error.pos), error) from error
            except ValueError as error:
                raise records.not_json(self.where(), error) from error
            else:
                record = Record(self._place, self._line, end - self._at, value)
                if record.size > records.MOST_CHARACTERS:
                    raise records.too_large(record.where)
                self._go(end)
                return record

    def _go(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_on(self) -> bool:
        """Double what lies ahead, so that a long value is parsed only a few times."""
        ahead = len(self._text) - self._at
        if ahead > records.MOST_CHARACTERS:
            raise records.too_large(self.where())
        more, size = [], 0
        for piece in self._pieces:
            more.append(piece)
            if (size := size + len(piece)) > ahead:
                break
        if size:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return size > 0
