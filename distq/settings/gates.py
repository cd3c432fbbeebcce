"""What is asked of a finished checkpoint, for `quantize` and `verify` alike."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GateSettings:
    def check_gates(self) -> None:
        pass
