"""Read a file as people save it: compressed, any line ending, UTF-8, -16 or -32 by its mark."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from distq.errors import DistqError, first_line

_CHUNK_BYTES = 2**20
# UTF-32's marks begin with UTF-16's, so they come first.
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HEAD_BYTES = 4096
_BZIP2 = re.compile(rb"BZh[1-9]1AY&SY")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """The file's bytes, unpacked if they begin as gzip, bzip2, xz or Zstandard does."""
    try:
        with path.open("rb") as file, _unpacked(file, path) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            message = f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        else:
            message = f"{path} is damaged or cut short: {first_line(error)}. Copy it again."
        raise DistqError(message) from error


def _unpacked(file: io.BufferedReader, path: Path) -> io.BufferedIOBase:
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if _BZIP2.match(head):
        return bz2.open(file)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(str(path), "zstd"))
    return file


def binary_kind(path: Path) -> str | None:
    """What the file is, if its first bytes show that it is not text."""
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"PK\x03\x04"):
        return "a zip archive or an office document"
    if head[257:262] == b"ustar" and b"\0" in head:
        return "a tar archive"
    if head.startswith(b"%PDF-"):
        return "a PDF"
    if b"\0" in head and _encoding(head) == "utf-8-sig":
        line = head.count(b"\n", 0, head.index(b"\0")) + 1
        return f"binary, or UTF-16 without a byte-order mark: line {line} has a NUL byte"
    return None


def _encoding(head: bytes) -> str:
    return next((encoding for mark, encoding in _ENCODINGS if head.startswith(mark)), "utf-8-sig")


def read_text(path: Path) -> Iterator[str]:
    """The text in pieces, with every line ending as a newline."""
    line = 1
    remedy = "Save it as plain UTF-8 text."
    try:
        with open_bytes(path) as file:
            chunk = file.read(_CHUNK_BYTES)
            encoding = _encoding(chunk)
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
            while True:
                piece = decoder.decode(chunk, final=not chunk)
                if (nul := piece.find("\0")) >= 0:
                    line += piece.count("\n", 0, nul)
                    raise DistqError(
                        f"{path}, line {line}: a NUL byte, as in a binary file or UTF-16 "
                        f"without a byte-order mark. {remedy}"
                    )
                line += piece.count("\n")
                yield piece
                if not chunk:
                    return
                chunk = file.read(_CHUNK_BYTES)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise DistqError(
            f"{path}, line {line}: byte {error.object[error.start]:#04x} is not valid "
            f"{error.encoding.upper()}. {remedy}"
        ) from error
