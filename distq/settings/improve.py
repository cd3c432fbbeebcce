"""The settings of `distq improve`."""

from dataclasses import dataclass, field
from pathlib import Path

from distq.settings.checks import parse_duration, require_text
from distq.settings.job import JobSettings


@dataclass(frozen=True, kw_only=True)
class ImproveSettings(JobSettings):
    """One `distq improve` job. time: in all, with that of earlier runs on the same output."""

    checkpoint: str
    time: str = field()  # no default here
    mlx_path: str | None = None
    source: str | None = None
    report: str | None = None

    def __post_init__(self) -> None:
        self.check_job()
        require_text(self, "checkpoint", "mlx_path", "source", "report")
        _ = self.seconds

    @property
    def seconds(self) -> float:
        return parse_duration(self.time, "--time")

    @property
    def output(self) -> Path:
        """By default beside the checkpoint, or in the current folder for one on the hub."""
        given = Path(self.checkpoint).expanduser()
        named = given.resolve() if given.exists() else Path(given.name)
        return Path(self.mlx_path or f"{named}-improved").expanduser().resolve()
