"""What is asked of a finished checkpoint, for `quantize` and `verify` alike."""

import math
from dataclasses import dataclass

from distq.errors import UsageError
from distq.settings.checks import flag, require_at_least

BEHAVIOUR_LIMITS = (
    "min_same_tokens",
    "min_tool_match",
    "max_unended",
    "max_looping",
    "max_context_kl",
)
LIMITS = ("max_kl", "max_perplexity_ratio", *BEHAVIOUR_LIMITS)
# What --behaviour asks where no flag says otherwise.
BEHAVIOUR_GATES = dict(zip(BEHAVIOUR_LIMITS, (2, 0.5, 0.25, 0.25, 1), strict=True))
ANSWER_TOKENS, ANSWER_TOKENS_ON_A_PAGE = 8, 48


@dataclass(frozen=True, kw_only=True)
class GateSettings:
    """None of these changes the checkpoint, so none is part of a job's fingerprint."""

    max_kl: float | None = None
    max_perplexity_ratio: float | None = None
    behaviour: bool = False
    min_same_tokens: float | None = None
    min_tool_match: float | None = None
    max_unended: float | None = None
    max_looping: float | None = None
    max_context_kl: float | None = None
    answer_length: int = 128
    long_context: int = 4096
    report: str | None = None
    prompt: tuple[str, ...] = ()
    max_tokens: int | None = None

    def check_gates(self) -> None:
        for field in LIMITS:
            limit = getattr(self, field)
            if limit is not None and not 0 <= limit < math.inf:
                raise UsageError(f"{flag(field)} {limit} is out of range. Give 0 or more.")
        for field in ("min_tool_match", "max_unended", "max_looping"):
            if (getattr(self, field) or 0) > 1:
                raise UsageError(f"{flag(field)} is a share. Give 0 to 1, such as 0.25.")
        require_at_least(self, 0, "max_tokens")
        require_at_least(self, 8, "answer_length", "long_context")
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
        return bool(self.prompt or self.behaviour_limits) or any(v is not None for v in given)

    @property
    def behaviour_limits(self) -> dict[str, float]:
        """By field. Behaviour is measured if there is any."""
        given = {field: getattr(self, field) for field in BEHAVIOUR_LIMITS}
        return (BEHAVIOUR_GATES if self.behaviour else {}) | {
            f: v for f, v in given.items() if v is not None
        }

    @property
    def needs_answers(self) -> bool:
        """From the source and the checkpoint, each loaded whole."""
        return bool(self.behaviour_limits.keys() - {"max_context_kl"})

    @property
    def answer_tokens(self) -> int:
        if self.max_tokens is not None:
            return self.max_tokens
        return ANSWER_TOKENS_ON_A_PAGE if self.report or self.prompt else ANSWER_TOKENS
