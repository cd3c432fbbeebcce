"""Where text comes from, for `quantize` and `verify` alike."""

from dataclasses import dataclass

from distq.settings.checks import require_text


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    data: str | None = None

    def check_data(self) -> None:
        require_text(self, "data")
