"""A request's prompt as tokens, through the chat template as mlx-lm applies it."""

from collections.abc import Mapping, Sequence
from typing import Any

from distq.errors import DistqError, UsageError, first_line
from distq.settings import flag
from distq.settings.generate import Request
from distq.sources.tokenizer import Tokenizer

PLACEHOLDER = "DISTQ-USER-TURN"
_REMEDY = "Check --system-prompt and --chat-template-config, or pass --ignore-chat-template."
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def prompt_tokens(
    tokenizer: Tokenizer, request: Request, left_open: bool = False, remedy: str = _REMEDY
) -> list[int]:
    """With a cache file, only what follows it. left_open: end inside the user's turn."""
    if request.ids:
        return request.ids
    continues = request.prompt_cache_file is not None
    if not is_chat(tokenizer, request):
        return list(tokenizer.encode(request.prompt, add_special_tokens=not continues))
    first, *rest = request.messages
    text = render(tokenizer, request, request.messages, left_open, remedy)
    if continues:
        marked = render(tokenizer, request, [{**first, "content": PLACEHOLDER}, *rest], left_open)
        text = text[len(marked.partition(PLACEHOLDER)[0]) :]
    return list(tokenizer.encode(text, add_special_tokens=False))


def has_template(templater: Any) -> bool:
    return any(getattr(templater, name, None) for name in ("has_chat_template", "chat_template"))


def is_chat(templater: Any, request: Request) -> bool:
    has_own = has_template(templater)
    if request.use_default_chat_template or (has_own and not request.ignore_chat_template):
        return True
    remedy = "drop --ignore-chat-template" if has_own else "pass --use-default-chat-template"
    if not isinstance(request.prompt, str):
        raise UsageError(f"Messages need a chat template. Give the prompt as text, or {remedy}.")
    for field in ("system_prompt", "prefill_response", "chat_template_config"):
        if getattr(request, field) is not None:
            raise UsageError(
                f"{flag(field)} needs a chat template. Put the text in --prompt, or {remedy}."
            )
    return False


def render(
    templater: Any,
    request: Request,
    messages: Sequence[Mapping[str, Any]],
    left_open: bool = False,
    remedy: str = _REMEDY,
) -> str:
    """templater: a tokenizer, or a vision model's processor."""
    if request.prefill_response and not left_open:
        messages = [*messages, {"role": "assistant", "content": request.prefill_response}]
        left_open = True
    options = dict(request.template_arguments)
    if request.use_default_chat_template and not has_template(templater):
        options["chat_template"] = _CHATML
    try:
        return str(
            templater.apply_chat_template(
                list(messages),
                tokenize=False,
                continue_final_message=left_open,
                add_generation_prompt=not left_open,
                **options,
            )
        )
    except Exception as error:  # a template is a program, and raises what it likes
        raise DistqError(f"The chat template fails: {first_line(error)}. {remedy}") from error
