"""Read a file as people save it: compressed, any line ending, UTF-8, -16 or -32 by its mark."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from charset_normalizer.utils import identify_sig_or_bom
from xopen import xopen

from distq.errors import DistqError, first_line

_HEAD_BYTES = 4096
_LONGEST_PIECE = 2**20
_REMEDY = "Save it as plain UTF-8 text."


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes, unpacked."""
    try:
        # By its descriptor, so that xopen goes by the contents and not by the name.
        with open(os.open(path, os.O_RDONLY), "rb") as file, xopen(file, "rb", threads=0) as plain:
            yield plain
    except DistqError:
        raise
    except Exception as error:  # each unpacker has errors of its own
        if isinstance(error, OSError) and error.strerror:
            message = f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        else:
            message = f"{path} is damaged or cut short: {first_line(error)}. Copy it again."
        raise DistqError(message) from error


def binary_kind(path: Path) -> str | None:
    """What the file is, if its first bytes show that it is not text."""
    head = _head(path)
    if head.startswith(b"PK\x03\x04"):
        return "a zip archive or an office document"
    if head.startswith(b"%PDF-"):
        return "a PDF"
    if b"\0" in head and not identify_sig_or_bom(head)[0]:
        line = head.count(b"\n", 0, head.index(b"\0")) + 1
        return f"binary, a tar archive, or UTF-16 without a byte-order mark: line {line} has a NUL"
    return None


def read_text(path: Path) -> Iterator[str]:
    """The lines, each ending in a newline however it was saved. A long one comes in pieces."""
    line, encoding = 1, identify_sig_or_bom(_head(path))[0] or "utf_8"
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding.replace("utf_8", "utf_8_sig"))
        try:
            while piece := text.readline(_LONGEST_PIECE):
                if "\0" in piece:
                    raise DistqError(
                        f"{path}, line {line}: a NUL byte, as in a binary file or UTF-16 "
                        f"without a byte-order mark. {_REMEDY}"
                    )
                line += piece[-1] == "\n"
                yield piece
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise DistqError(
                f"{path}, line {line}: byte {error.object[error.start]:#04x} is not valid "
                f"{error.encoding.upper()}. {_REMEDY}"
            ) from error


def _head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_HEAD_BYTES)
