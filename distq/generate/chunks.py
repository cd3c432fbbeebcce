"""What generation hands back."""

from dataclasses import dataclass
from typing import Literal

Reason = Literal["end", "stop", "length", "cancelled"]


@dataclass(frozen=True)
class Candidate:
    """logprob: after the repetition penalty and the schema, before the temperature."""

    id: int
    text: str
    logprob: float


@dataclass(frozen=True)
class Token(Candidate):
    """A chosen token. top: the likeliest at its position, best first."""

    from_draft: bool
    top: tuple[Candidate, ...]


@dataclass(frozen=True)
class Ending:
    """Why generation stopped, and what it cost.

    reason: "end" is an end-of-sequence or end-of-turn token, and "stop" is `stop_string`.
    cached_tokens: those of `prompt_tokens` that came from a cache, and so count for no speed.
    seed: the one that was used, which repeats the answer.
    """

    reason: Reason
    stop_string: str | None
    prompt_tokens: int
    cached_tokens: int
    prompt_tokens_per_second: float
    generated_tokens: int
    tokens_per_second: float
    peak_memory_bytes: int
    draft_tokens: int
    accepted_draft_tokens: int
    seed: int | None = None


@dataclass(frozen=True)
class Chunk:
    """A new token, and the text that is now certain, which may lag. The last has an ending."""

    text: str
    tokens: tuple[Token, ...]
    ending: Ending | None = None
