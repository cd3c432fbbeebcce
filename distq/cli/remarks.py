"""Write about the work without depending on it: a closed pipe or a full disk ends no job."""

import os
import sys
from typing import TextIO

from distq.evaluate.wording import printable


class Tolerant:
    """A text stream that, once it cannot be written to, discards what it is given."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # What it has buffered would otherwise fail again as Python exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def remark(message: str) -> None:
    Tolerant(sys.stderr).write(printable(message) + "\n")
