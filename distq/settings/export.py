"""The settings of `distq export`."""

from dataclasses import dataclass

from distq.settings.checks import require_one_of, require_text
from distq.settings.quantize import DTYPES


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """One `distq export` call."""

    checkpoint: str
    output: str | None = None
    dtype: str | None = None
    overwrite: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_text(self, "checkpoint", "output")
        require_one_of(self, DTYPES, "dtype")
