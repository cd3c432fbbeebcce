"""The settings of `distq verify`."""

from dataclasses import dataclass

from distq.errors import UsageError
from distq.settings.checks import flag, require_at_least, require_text
from distq.settings.data import DataSettings
from distq.settings.gates import LIMITS, GateSettings
from distq.settings.memory import MemorySettings


@dataclass(frozen=True, kw_only=True)
class VerifySettings(DataSettings, GateSettings, MemorySettings):
    """One `distq verify` job. others: more checkpoints, to be shown beside the first."""

    checkpoint: str
    others: tuple[str, ...] = ()
    source: str | None = None
    no_source: bool = False
    num_samples: int | None = None
    sequence_length: int | None = None
    seed: int = 123
    revision: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        self.check_data()
        self.check_gates()
        _ = self.memory_limits
        require_at_least(self, 0, "seed")
        require_at_least(self, 1, "num_samples")
        require_at_least(self, 2, "sequence_length")
        require_text(self, "checkpoint", "source")
        if "" in self.others:
            raise UsageError("A checkpoint is empty. Give a value.")
        if self.no_source and (needy := self.flag_that_needs_a_source()):
            raise UsageError(f"{needy} and --no-source contradict each other. Give only one.")

    @property
    def names(self) -> tuple[str, ...]:
        return self.checkpoint, *self.others

    @property
    def ggufs(self) -> list[str]:
        return [name for name in self.names if name.lower().endswith(".gguf")]

    def flag_that_needs_a_source(self) -> str | None:
        if self.ggufs:
            return "a GGUF file"
        if self.behaviour:
            return "--behaviour"
        fields = ("source", "revision", *LIMITS)
        return next((flag(field) for field in fields if getattr(self, field) is not None), None)
