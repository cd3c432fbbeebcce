"""CSV and TSV. The header is the line that names a wanted field, and it shows the separator."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distq.calibration import records
from distq.calibration.records import Record
from distq.errors import DistqError
from distq.events import Listener, Notice

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # which no text file holds: in a table of one column, a comma is text
_MOST_LINES_ABOVE = 50
_LONGEST_HEADER = 2**16
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w .()/-]{0,40}")


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]

    @property
    def padded(self) -> bool:
        return any(name != name.strip() for name in self.names)

    def could_head(self, row: "_Header") -> bool:
        named = self.names[not self.names[0] :]  # pandas leaves its index without a name
        fits = len(self.names) >= max(len(row.names), 2) and self.padded <= row.padded
        return fits and all(map(_COLUMN_NAME.fullmatch, named))


def read_table(path: Path, field: str | None, quotes: bool, report: Listener) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * records.MOST_CHARACTERS))
    header = _find_header(path, field, report)
    if header is None:
        return
    names = [records.plain(name) for name in header.names]
    wanted = records.needed(names, field, f"{path}, line {header.line}")
    if repeated := [name for name in wanted if names.count(name) > 1]:
        raise DistqError(
            f"{path}, line {header.line}: two columns are named {records.quoted(repeated[0])}. "
            "Rename one."
        )
    columns = {name: names.index(name) for name in wanted}
    width = max(index for index, name in enumerate(names) if name) + 1
    place, padded, repeats = f"{path}, line", header.padded, 0
    for number, cells in _rows(path, header, quotes):
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < width or any(map(str.strip, cells[len(names) :])):
            raise DistqError(
                f"{place} {number}: {len(cells)} cells, but the header on line {header.line} has "
                f"{width}. Put text that holds {records.quoted(header.separator)} or a line break "
                "in double quotes, and remove lines that are not rows."
            )
        if width > 1 and all(records.plain(cells[i][:80]) == names[i] for i in range(width)):
            repeats += 1
            continue
        row = {name: cells[i].strip() if padded else cells[i] for name, i in columns.items()}
        yield Record(place, number, sum(map(len, row.values())), row)
    if repeats:
        report(Notice(f"{path}: passed over {repeats:,} repeats of the header."))


def _rows(path: Path, header: _Header, quotes: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    start, size = header.line + 1, 0

    def within_limit() -> Iterator[str]:
        nonlocal size
        for line in itertools.islice(records.lines(path), header.line, None):
            if (size := size + len(line) + 1) > records.MOST_CHARACTERS:
                raise records.too_large(f"{path}, line {start}")
            yield line + "\n"

    reader = csv.reader(
        within_limit(),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=header.padded,
        strict=True,
    )
    try:
        for cells in reader:
            yield start, cells
            start, size = header.line + reader.line_num + 1, 0
    except csv.Error as error:
        raise DistqError(
            f"{path}, line {start}: a cell opens with a quote, and does not end with one. Double "
            "the quotes inside cells; or, if quotes are only text here, add ,quotes=off to the "
            "source."
        ) from error


def _find_header(path: Path, field: str | None, report: Listener) -> _Header | None:
    """None for an empty file."""
    filled = (
        (number, line[:_LONGEST_HEADER])
        for number, line in enumerate(records.lines(path), 1)
        if line.strip(_SEPARATORS + ' "')
    )
    top = [_readings(*line) for line in itertools.islice(filled, _MOST_LINES_ABOVE)]
    if not top:
        return None
    fitting = [next((h for h in ways if records.has_shape(h.names, field)), None) for ways in top]
    above = next((index for index, header in enumerate(fitting) if header), None)
    if above is None:
        widest = max((ways[0] for ways in top[:3]), key=lambda header: len(header.names))
        shown = top[0][0] if len(top[0][0].names) > 1 else widest
        raise records.no_field(f"{path}, line {shown.line}", shown.names, field)
    header, *below = filter(None, fitting[above : above + 3])
    if len(header.names) == 1 and (other := next((h for h in below if len(h.names) > 1), None)):
        raise DistqError(
            f"{path}: the header may be line {header.line} or line {other.line}. "
            "Remove the title, or put the cell in double quotes."
        )
    # A title may stand above the header. What looks like a header itself makes this one a row.
    adjoins = above and top[above - 1][0].line == header.line - 1
    rivals = (ways[0] for ways in top[:above] if adjoins and ways[0].could_head(header))
    if rival := next(rivals, None):
        lack = records.no_field(f"{path}, line {rival.line}", rival.names, field)
        raise DistqError(f"{lack} If line {header.line} is the header, put a blank line above it.")
    if above:
        report(Notice(f"{path}: took line {header.line} as the header, and nothing above it."))
    return header


def _readings(number: int, line: str) -> list[_Header]:
    """The ways to split a line, the one with the most cells first."""
    ways = []
    for separator in _NO_SEPARATOR + _SEPARATORS:
        (cells,) = csv.reader([line], delimiter=separator)
        ways.append(_Header(number, separator, [_unquoted(cell) for cell in cells]))
    return sorted(ways, key=lambda header: -len(header.names))


def _unquoted(cell: str) -> str:
    """A quote after padding is still a quote."""
    return cell.replace('"', "") if cell.lstrip().startswith('"') else cell
