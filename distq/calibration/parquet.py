"""Parquet, a few rows at a time, and only the columns that hold text."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distq.calibration import files, records
from distq.calibration.records import Record
from distq.errors import DistqError, first_line

_ROWS_AT_ONCE = 64
_BUFFER_BYTES = 2**20


def read_parquet(path: Path, field: str | None) -> Iterator[Record]:
    import pyarrow.parquet

    with _seekable(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            columns = records.needed(table.schema_arrow.names, field, str(path))
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield records.row(f"{path}, row", number, row)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise DistqError(
                f"{path} is not readable as Parquet: {first_line(error)}. Copy it again, or name "
                "its true format, like ,format=jsonl."
            ) from error


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[Any]:
    """Parquet is read from its end, so a compressed file is first unpacked to disk."""
    with files.open_bytes(path) as file:
        if isinstance(getattr(file, "raw", None), io.FileIO):
            yield file
        else:
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(file, unpacked)
                yield unpacked
