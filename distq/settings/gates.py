"""What is asked of a finished checkpoint, for `quantize` and `verify` alike."""

import math
from dataclasses import dataclass

from distq.errors import UsageError
from distq.settings.checks import flag, require_at_least

LIMITS = ("max_kl", "max_perplexity_ratio")
ANSWER_TOKENS, ANSWER_TOKENS_ON_A_PAGE = 8, 48


@dataclass(frozen=True, kw_only=True)
class GateSettings:
    """None of these changes the checkpoint, so none is part of a job's fingerprint."""

    max_kl: float | None = None
    max_perplexity_ratio: float | None = None
    report: str | None = None
    prompt: tuple[str, ...] = ()
    max_tokens: int | None = None

    def check_gates(self) -> None:
        for field in LIMITS:
            limit = getattr(self, field)
            if limit is not None and not 0 <= limit < math.inf:
                raise UsageError(f"{flag(field)} {limit} is out of range. Give 0 or more.")
        require_at_least(self, 0, "max_tokens")
        if self.report is not None and not self.report.lower().endswith((".html", ".htm")):
            raise UsageError(f"--report {self.report} is not a page's name. End it with .html.")
        if isinstance(self.prompt, str):
            object.__setattr__(self, "prompt", (self.prompt,))
        for prompt in self.prompt:
            if not prompt.strip():
                raise UsageError("A --prompt is empty. Give some text.")
            if prompt != prompt.encode(errors="replace").decode():
                raise UsageError("A --prompt is not UTF-8. Check the terminal's encoding.")
        if self.prompt and self.max_tokens == 0:
            raise UsageError("--max-tokens 0 leaves --prompt unanswered. Give only one.")

    @property
    def asks_for_checks(self) -> bool:
        given = (self.max_kl, self.max_perplexity_ratio, self.report, self.max_tokens)
        return bool(self.prompt) or any(value is not None for value in given)

    @property
    def answer_tokens(self) -> int:
        if self.max_tokens is not None:
            return self.max_tokens
        return ANSWER_TOKENS_ON_A_PAGE if self.report or self.prompt else ANSWER_TOKENS
