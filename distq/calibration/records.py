"""A record as a reader hands it on, the limits on it, and how its fields are found."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from distq.calibration import files
from distq.errors import DistqError

MOST_CHARACTERS = 32_000_000
MOST_LEVELS = 64
CHATS = ("messages", "conversations", "conversation")
CONTEXTS = ("input", "context")  # more of the user's turn, beside an instruction or a question
# Beside an instruction, a prompt is the scaffold that the record was generated with.
_ASKING = ("instruction", "prompt", "question", "query", "problem", "input")
_ANSWERING = ("chosen", "output", "response", "completion", "solution", "answer")
_SHAPES = (
    *(("messages",), ("conversations",), ("prompt", "completion"), ("text",), ("conversation",)),
    *itertools.product(_ASKING, _ANSWERING),
    ("chosen",),
    ("inputs", "targets"),
)
_LIKELY_TEXT = ("content", "body", "code", "document", "sentence", "article")


class Record(NamedTuple):
    """size: at least the length of its text. unparsed: `content` is still a line of JSON."""

    place: str
    number: int
    size: int
    content: object
    unparsed: bool = False

    @property
    def where(self) -> str:
        return f"{self.place} {self.number}"

    def load(self) -> object:
        value = parse_json(str(self.content), self.where) if self.unparsed else self.content
        measure(value, self.where)
        return value


def row(place: str, number: int, content: object) -> Record:
    return Record(place, number, measure(content, f"{place} {number}"), content)


def parse_json(text: str, where: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise not_json(where, error) from None


def measure(value: object, where: str) -> int:
    """The characters in a record, which must be within the limits."""
    size, level = 0, [value]
    for _ in range(MOST_LEVELS + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict | list):
                below += item.values() if isinstance(item, dict) else item
        size += len(below)
        if size > MOST_CHARACTERS:
            raise too_large(where)
        if not (level := below):
            return size
    raise too_deep(where)


def lines(path: Path) -> Iterator[str]:
    """Without their endings. One that is past the limit is refused before it is read whole."""
    number, line = 1, ""
    for piece in files.read_text(path):
        if len(line := line + piece) > MOST_CHARACTERS + 1:
            raise too_large(f"{path}, line {number}")
        if line[-1] == "\n":
            yield line[:-1]
            number, line = number + 1, ""
    yield line


def too_large(where: str) -> DistqError:
    return DistqError(
        f"{where}: a record is over the limit of {MOST_CHARACTERS:,} characters. "
        "Split it into smaller records, or save it as plain text."
    )


def too_deep(where: str) -> DistqError:
    return DistqError(f"{where}: a record is nested over {MOST_LEVELS} levels deep. Flatten it.")


def not_json(where: str, error: Exception) -> DistqError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return DistqError(f"{where}: not valid JSON ({cause}). Mend or remove the record.")


def plain(name: object) -> str:
    """A field's name, less letter case and padding."""
    return str(name).strip(" \t\ufeff\xa0").casefold()


def shapes(field: str | None) -> tuple[tuple[str, ...], ...]:
    """The sets of fields that make a record, the preferred first."""
    return _SHAPES if field is None else ((plain(field),),)


def has_shape(names: Iterable[object], field: str | None) -> bool:
    return any(map(set(map(plain, names)).issuperset, shapes(field)))


def needed(names: list[str], field: str | None, where: str) -> list[str]:
    """The columns of a table that are worth reading."""
    if not has_shape(names, field):
        raise no_field(where, names, field)
    present = set(map(plain, names))
    whole = [shape for shape in shapes(field) if present.issuperset(shape)]
    exchanges = any(len(shape) == 2 and shape != ("prompt", "completion") for shape in whole)
    wanted = {"tools", "system", *CONTEXTS * exchanges}.union(*whole)
    return [name for name in names if plain(name) in wanted]


def no_field(where: str, names: Iterable[object], field: str | None) -> DistqError:
    found = [str(name) for name in names]
    wanted = '"text", "messages", "conversations", or pair like "prompt" and "completion"'
    guess = next((name for name in found if plain(name) in _LIKELY_TEXT), "NAME")
    return DistqError(
        f"{where}: no {wanted if field is None else quoted(field)} field "
        f"(found {', '.join(map(quoted, found[:12])) or 'none'}). Pass --text-field "
        f"{found[0] if len(found) == 1 and found[0].isidentifier() else guess}, "
        "or add ,field=NAME to this source alone."
    )


def quoted(text: object) -> str:
    return json.dumps(str(text)[:40], ensure_ascii=False)
