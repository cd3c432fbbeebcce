"""What `quantize` and `improve` have in common: text, windows and machines."""

import os
from dataclasses import dataclass

from distq.errors import UsageError
from distq.settings.checks import require_at_least, require_text
from distq.settings.data import DataSettings
from distq.settings.fleet import parse_fleet
from distq.settings.memory import MemorySettings


@dataclass(frozen=True, kw_only=True)
class JobSettings(DataSettings, MemorySettings):
    time: str | None = None
    sequence_length: int | None = None
    batch_size: int = 2
    seed: int = 123
    revision: str | None = None
    trust_remote_code: bool = False
    overwrite: bool = False
    dry_run: bool = False
    plan_for: str | None = None
    work_dir: str | None = None

    def check_job(self) -> None:
        self.check_data()
        require_at_least(self, 0, "seed")
        require_at_least(self, 1, "batch_size")
        require_at_least(self, 2, "sequence_length")
        require_text(self, "work_dir")
        _ = self.memory_limits, self.plan_for and parse_fleet(self.plan_for)

    def require_real_machines(self) -> None:
        if self.plan_for is not None:
            raise UsageError("--plan-for plans for machines that are not here. Add --dry-run.")

    @property
    def spill_folder(self) -> str | None:
        return self.work_dir and os.path.expanduser(self.work_dir)
