"""`--max-memory`, for `quantize` and `verify` alike."""

from dataclasses import dataclass

from distq.errors import UsageError
from distq.settings.checks import parse_size


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    """max_memory: one size for every rank, or a list with a size or "auto" for each."""

    max_memory: str | None = None

    @property
    def memory_limits(self) -> list[int | None]:
        given = ["auto"] if self.max_memory is None else self.max_memory.split(",")
        if len(given) > 1 and any(size.strip().isdecimal() for size in given):
            given = [str(self.max_memory)]  # a decimal comma, as in 1,5GB
        return [
            None if size.strip() == "auto" else max(parse_size(size, "--max-memory"), 1)
            for size in given
        ]

    def memory_of(self, rank: int, ranks: int) -> int | None:
        limits = self.memory_limits
        if len(limits) not in (1, ranks):
            raise UsageError(
                f"--max-memory has {len(limits)} sizes. Give one, or one for each of the "
                f"{ranks} ranks."
            )
        return limits[rank % len(limits)]
