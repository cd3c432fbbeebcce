"""A chat as the text that one model would see."""

import dataclasses
import functools
import json
import re

from distq.calibration.shapes import Chat, Message, Unusable
from distq.errors import first_line
from distq.events import Listener, Notice
from distq.sources.tokenizer import Tokenizer

_PROBE = Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_MARK = "DISTQ-THOUGHT-{}-END"


class Template:
    def __init__(self, tokenizer: Tokenizer, report: Listener) -> None:
        self._tokenizer = tokenizer
        self._say_once = functools.cache(lambda text: report(Notice(text)))

    def render(self, chat: Chat) -> str:
        if not self._tokenizer.has_chat_template:
            self._say_once("The model has no chat template, so chats are read as plain text.")
            turns = map(_with_calls_as_text, chat.messages)
            return chat.bare or "\n\n".join(f"{m['role']}: {m['content']}" for m in turns)
        text = self._with_thinking(chat)
        if any("tool_calls" in message for message in chat.messages):
            spoken = [{k: v for k, v in m.items() if k != "tool_calls"} for m in chat.messages]
            if self._renders_as(dataclasses.replace(chat, messages=spoken), text):
                self._say_once("The chat template leaves tool calls out, so they go in as JSON.")
                spelled = list(map(_with_calls_as_text, chat.messages))
                return self._with_thinking(dataclasses.replace(chat, messages=spelled))
        return text

    @functools.cached_property
    def bos(self) -> int | None:
        """The BOS that opens a chat, unless the template opens every turn with that token."""
        bos: int | None = self._tokenizer.bos_token_id
        try:
            tokens = self._tokenizer.encode(self.render(_PROBE), add_special_tokens=False)
        except Unusable:
            return None
        return bos if tokens[:1] == [bos] and tokens.count(bos) == 1 else None

    def _with_thinking(self, chat: Chat) -> str:
        """Put back the thinking that many templates cut: it is most of what models write."""
        text, split = self._apply(chat), list(map(_thought_and_answer, chat.messages))
        thoughts = [thought.strip() for thought, _ in split if thought.strip()]
        if not thoughts or thoughts[-1] in text:
            return text
        if "think" not in str(self._tokenizer.chat_template):
            self._say_once(
                "The model's chat template has no place for thinking, so it is left out."
            )
            return text
        self._say_once(
            "The chat template cuts the thinking out of finished turns, so it is put back."
        )
        marked = [
            {k: v for k, v in message.items() if k not in _THOUGHTS}
            | {"content": _MARK.format(turn) + answer}
            if thought.strip()
            else message
            for turn, (message, (thought, answer)) in enumerate(
                zip(chat.messages, split, strict=True)
            )
        ]
        text = self._apply(dataclasses.replace(chat, messages=marked))
        for turn, (thought, _) in enumerate(split):
            # The template may have written empty thinking of its own before the answer.
            place = rf"(<think>\s*</think>\s*)?{_MARK.format(turn)}"
            text = re.sub(place, f"<think>{thought}</think>".replace("\\", "\\\\"), text)
        return text

    def _renders_as(self, chat: Chat, text: str) -> bool:
        try:
            return self._with_thinking(chat) == text
        except Unusable:
            return False

    def _apply(self, chat: Chat) -> str:
        tools = {"tools": chat.tools} if chat.tools else {}
        try:
            return str(self._tokenizer.apply_chat_template(chat.messages, tokenize=False, **tools))
        except Exception as error:  # a template raises what it likes
            raise Unusable(f"refused by the chat template ({first_line(error)[:120]})") from error


def _thought_and_answer(message: Message) -> tuple[str, str]:
    if message["role"] != "assistant":
        return "", message["content"]
    thought, _, answer = message["content"].rpartition("</think>")
    given = (message[name] for name in _THOUGHTS if isinstance(message.get(name), str))
    return thought.lstrip().removeprefix("<think>") or next(given, ""), answer


def _with_calls_as_text(message: Message) -> Message:
    calls = [
        json.dumps(call["function"], ensure_ascii=False, default=str)
        for call in message.get("tool_calls", ())
    ]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}
