"""JSON Lines and JSON, a record at a time, whichever of the two the file's name says.

Python's own decoder parses each record. Streaming parsers such as ijson refuse the NaN that
Python writes, and turn half of a character into "?" without a word.
"""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from distq.calibration import files, records
from distq.calibration.records import Record
from distq.errors import DistqError

_BLANK = " \t\ufeff\xa0"  # files that were joined have marks inside
_GAP = re.compile(rf"[\n,{_BLANK}]*")
_LONGEST_LITERAL = 16  # an error this near the end of what has been read may be no error


def read_lines(path: Path, field: str | None) -> Iterator[Record]:
    """Lines stay unparsed until they are wanted, unless they are plainly not whole objects."""
    first = next((line for piece in files.read_text(path) if (line := piece.strip())), "")
    if first == "{" or first.startswith("["):
        yield from read_values(path, field)
        return
    for number, line in enumerate(records.lines(path), 1):
        if line := line.strip(_BLANK):
            record = Record(f"{path}, line", number, len(line), line, True)
            if line[0] != "{" or line[-1] != "}":
                record.load()
            yield record


def read_values(path: Path, field: str | None) -> Iterator[Record]:
    """An array's items, values one after another, or the one array inside a lone object."""
    values = _values(path)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and (inner := _wrapped(first[0].content, field)):
        return (records.row(f"{path}, record", *item) for item in enumerate(inner, 1))
    return itertools.chain(first, values)


def _wrapped(value: object, field: str | None) -> list[object]:
    if not isinstance(value, dict) or records.has_shape(value, field):
        return []
    arrays = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return arrays[0] if len(arrays) == 1 else []


def _values(path: Path) -> Iterator[Record]:
    """Those inside an outermost array, or outside any. Little more than one is in memory."""
    pieces, place, decode = files.read_text(path), f"{path}, line", json.JSONDecoder().raw_decode
    text, at, line, in_array = "", 0, 1, False
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = decode(text, at)
        except json.JSONDecodeError as error:
            if len(text) - at > records.MOST_CHARACTERS:
                raise records.too_large(f"{place} {line}") from None
            unfinished = error.pos > len(text) - _LONGEST_LITERAL or "Unterminated" in error.msg
            if unfinished and (more := _at_least(len(text) - at, pieces)):
                text, at = text[at:] + more, 0  # doubled, so a long value is parsed few times
                continue
            if at == len(text):
                break
            line += text.count("\n", at, error.pos)
            raise records.not_json(f"{place} {line}", error) from error
        except (ValueError, RecursionError) as error:
            raise records.not_json(f"{place} {line}", error) from None
        yield Record(place, line, end - at, value)
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise DistqError(f"{place} {line}: the array does not end. Copy the file again.")


def _at_least(size: int, pieces: Iterator[str]) -> str:
    text = ""
    while len(text) <= size and (piece := next(pieces, "")):
        text += piece
    return text
