"""The settings of `distq generate`, and of one call to a loaded model."""

import json
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, cast

from distq.errors import UsageError
from distq.settings.checks import flag, require_at_least, require_one_of, require_text
from distq.settings.messages import Message, plain
from distq.settings.quantize import BITS, GROUP_SIZES

MOST_LOGPROBS = 10
NO_LIMIT = -1
CACHE_MEMORY = "2GB"
_FOR_TEXT = (
    *("system_prompt", "prefill_response", "use_default_chat_template", "chat_template_config"),
    "image",
)
# What each of these settings cannot be combined with, and why.
_CONFLICTS = {
    "json_schema": (("stop", "extra_eos_token"), "the document could end half-way"),
    "max_kv_size": (("kv_bits",), "a rotating cache cannot be quantized"),
    "prompt_cache_file": (("system_prompt",), "the cache already holds the start of the chat"),
    "image": (
        ("max_kv_size", "prompt_cache_file", "save_prompt_cache", "draft_model"),
        "images are run without a reusable cache",
    ),
    "compare": (("prompt_cache_file", "save_prompt_cache"), "a cache belongs to one model"),
    "ignore_chat_template": (
        ("use_default_chat_template", "chat_template_config"),
        "no template is applied",
    ),
}


@dataclass(frozen=True)
class Request:
    """A prompt, and how to answer it. Fields match the flags.

    prompt: text, a chat's messages, or token ids. seed: None draws a fresh one.
    """

    prompt: str | Sequence[Message] | Sequence[int]
    _: KW_ONLY
    system_prompt: str | None = None
    prefill_response: str | None = None
    ignore_chat_template: bool = False
    use_default_chat_template: bool = False
    chat_template_config: str | Mapping[str, Any] | None = None
    image: Sequence[str] = ()
    max_image_size: int = 1024

    temp: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    min_tokens_to_keep: int = 1
    repetition_penalty: float = 1.0
    repetition_context_size: int = 20
    seed: int | None = 123
    json_schema: str | Mapping[str, Any] | None = None
    top_logprobs: int = 0

    max_tokens: int = 100
    stop: Sequence[str] = ()
    extra_eos_token: Sequence[str] | Sequence[str | int] = ()

    max_kv_size: int | None = None
    kv_bits: int | None = None
    kv_group_size: int = 64
    quantized_kv_start: int = 5000
    prefill_step_size: int = 2048
    prompt_cache_file: str | None = None
    save_prompt_cache: str | None = None
    num_draft_tokens: int = 3

    def __post_init__(self) -> None:
        for field in ("stop", "extra_eos_token", "image"):
            given = getattr(self, field)
            items = [given] if isinstance(given, str | Path) else given
            object.__setattr__(self, field, tuple(map(str, items)))
            if "" in getattr(self, field):
                raise UsageError(f"{flag(field)} is empty. Give a value.")
        if self.seed is None:
            object.__setattr__(self, "seed", fresh_seed())
        require_text(self, "prompt_cache_file", "save_prompt_cache")
        self._check_text()
        self._check_ranges()
        for field, (others, reason) in _CONFLICTS.items():
            for other in others:
                if self._has(field) and self._has(other):
                    raise UsageError(
                        f"{flag(field)} does not go with {flag(other)}: {reason}. Drop one."
                    )
        _ = self.template_arguments

    def _has(self, field: str) -> bool:
        return getattr(self, field, None) not in (None, False, ())

    def _check_text(self) -> None:
        if not self.prompt:
            raise UsageError("The prompt is empty. Give a value.")
        if self.ids:
            for field in filter(self._has, _FOR_TEXT):
                raise UsageError(f"{flag(field)} needs text, and the prompt is token ids. Drop it.")
            return
        if not isinstance(self.prompt, str):
            messages, images = plain(cast(Sequence[Message], self.prompt))
            if None in images and not self.image:
                raise UsageError('An image part names no file. Give it "image": "a.jpg".')
            object.__setattr__(self, "prompt", messages)
            object.__setattr__(self, "image", tuple(filter(None, images)) + tuple(self.image))
        try:
            json.dumps([self.messages, self.prefill_response], ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise UsageError("The prompt is not valid UTF-8. Convert it first.") from error
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"The messages must be plain data: {error}. Convert them.") from error

    def _check_ranges(self) -> None:
        require_at_least(self, 0, "seed", "temp", "top_k", "quantized_kv_start", "num_draft_tokens")
        require_at_least(self, 1, "min_tokens_to_keep", "repetition_context_size")
        require_at_least(self, 1, "prefill_step_size", "max_image_size")
        require_at_least(self, 5, "max_kv_size")  # the first four tokens are always kept
        require_one_of(self, BITS, "kv_bits")
        require_one_of(self, GROUP_SIZES, "kv_group_size")
        if self.max_tokens != NO_LIMIT:
            require_at_least(self, 0 if self.save_prompt_cache else 1, "max_tokens")
        ranges = {
            "temp": (self.temp == 0 or self.temp >= 1e-6, "0, or 0.000001 or more"),
            "top_p": (0 < self.top_p <= 1, "more than 0, up to 1"),
            "min_p": (0 <= self.min_p <= 1, "0 to 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "more than 0; 1 is off"),
            "top_logprobs": (0 <= self.top_logprobs <= MOST_LOGPROBS, f"0 to {MOST_LOGPROBS}"),
        }
        for field, (holds, allowed) in ranges.items():
            if not holds:
                raise UsageError(
                    f"{flag(field)} {getattr(self, field)} is out of range. Give {allowed}."
                )

    @property
    def ids(self) -> list[int]:
        """The prompt, if it is token ids."""
        return [item for item in self.prompt if isinstance(item, int)]

    @property
    def messages(self) -> list[Message]:
        """The chat up to the answer."""
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        if isinstance(self.prompt, str):
            return [*system, {"role": "user", "content": self.prompt}]
        return [*system, *cast(Sequence[Message], self.prompt)]

    @property
    def template_arguments(self) -> Mapping[str, Any]:
        return _json_object(self.chat_template_config or {}, "--chat-template-config")

    def read_schema(self) -> Mapping[str, Any] | None:
        given = self.json_schema
        if not isinstance(given, str) or given.lstrip().startswith("{"):
            return None if given is None else _json_object(given, "--json-schema")
        try:
            return _json_object(Path(given).expanduser().read_bytes(), f"--json-schema {given}")
        except OSError as error:
            raise UsageError(
                f"--json-schema {given} cannot be read: {error.strerror}. "
                "Give a JSON object, or a file that holds one."
            ) from error


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(Request):
    """One `distq generate` call. Without a model, the prompt cache names it."""

    model: str | None = None
    adapter_path: str | None = None
    draft_model: str | None = None
    compare: str | None = None
    verbose: bool = True
    json: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_text(self, "model", "adapter_path", "draft_model", "compare")
        if self.model is None and self.prompt_cache_file is None:
            raise UsageError("--model is required. Add it, or see --help.")


def fresh_seed() -> int:
    return secrets.randbelow(2**31)


def _json_object(given: str | bytes | Mapping[str, Any], name: str) -> Mapping[str, Any]:
    try:
        found = json.loads(given) if isinstance(given, str | bytes) else given
        if isinstance(given, str | bytes):
            json.dumps(found, allow_nan=False)  # Python reads NaN and Infinity, which JSON lacks
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}. Correct it.") from error
    if not isinstance(found, Mapping):
        raise UsageError(f'{name} is not a JSON object. Write it like {{"name": "value"}}.')
    return found
