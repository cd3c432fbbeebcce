"""Hand each local file to the reader of its format."""

import json
from collections.abc import Iterator
from pathlib import Path

from distq.calibration import files, json_records, parquet, tables
from distq.calibration.locating import Local, format_of
from distq.calibration.records import Record
from distq.calibration.sampling import Sample
from distq.errors import DistqError
from distq.events import Listener, Notice, Progress
from distq.settings.data import Source


def read_files(local: Local, source: Source, sample: Sample, report: Listener) -> None:
    several = len(local.files) > 1
    for done, path in enumerate(local.files, 1):
        if format_of(path, source) == "text":
            sample.add_text(files.read_text(path))
        else:
            try:
                sample.add_records(read_records(path, source, report), source.field)
            except DistqError as error:
                if not several:
                    raise
                raise DistqError(
                    f"{error} A glob can leave the file out, and ,format=text reads every file "
                    "as plain text."
                ) from error
        if several:
            report(Progress(f"Reading {local.name}", done, len(local.files)))


def read_records(path: Path, source: Source, report: Listener) -> Iterator[Record]:
    match format_of(path, source):
        case "jsonl":
            return json_records.read_lines(path, source.field)
        case "json":
            return json_records.read_values(path, source.field)
        case "parquet":
            return parquet.read_parquet(path, source.field)
        case _:
            return tables.read_table(path, source.field, source.quotes != "off", report)


def remark_on(local: Local, source: Source, report: Listener) -> None:
    """Say what is read in a way that the user may not expect."""
    if local.binary:
        report(
            Notice(
                f"{local.name}: passed over files that are not text: {len(local.binary):,}, "
                f"the first being {local.binary[0]}."
            )
        )
    plain = all(format_of(path, source) == "text" for path in local.files)
    if plain and source.format is None:
        if _opens_with_an_object(local.files[0]):
            cause, form = "looks like JSON Lines", "jsonl"
        elif source.field is not None:
            cause, form = f"has no field {source.field}", "csv or the like"
        else:
            return
        report(
            Notice(
                f"{local.name} {cause}, and by its name is read as plain text. "
                f"If it holds records, add ,format={form}."
            )
        )


def _opens_with_an_object(path: Path) -> bool:
    try:
        first = next((line for line in files.read_text(path) if line.strip()), "")
        return isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return False
