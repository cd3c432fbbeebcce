"""The settings of `distq verify`."""

from dataclasses import dataclass

from distq.settings.checks import require_at_least, require_text
from distq.settings.data import DataSettings
from distq.settings.gates import GateSettings


@dataclass(frozen=True, kw_only=True)
class VerifySettings(DataSettings, GateSettings):
    """One `distq verify` job."""

    checkpoint: str
    source: str | None = None
    num_samples: int = 32
    sequence_length: int | None = None
    seed: int = 123
    revision: str | None = None
    trust_remote_code: bool = False

    default_sequence_length = 512

    def __post_init__(self) -> None:
        self.check_data()
        self.check_gates()
        require_at_least(self, 0, "seed")
        require_at_least(self, 1, "num_samples")
        require_at_least(self, 2, "sequence_length")
        require_text(self, "checkpoint", "source")
