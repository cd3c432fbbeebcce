"""The settings of `distq generate`."""

from dataclasses import dataclass

from distq.settings.checks import require_at_least, require_text


@dataclass(frozen=True, kw_only=True)
class GenerateSettings:
    """One `distq generate` call."""

    model: str
    prompt: str
    system_prompt: str | None = None
    max_tokens: int = 100
    temp: float = 0.0
    seed: int = 123
    ignore_chat_template: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_at_least(self, 0, "seed", "temp")
        require_at_least(self, 1, "max_tokens")
        require_text(self, "model", "prompt")
