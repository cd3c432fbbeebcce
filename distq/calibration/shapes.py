"""What a record says: a text, or a chat in the form that chat templates take."""

import contextlib
from dataclasses import dataclass
from typing import Any

from distq.calibration import records
from distq.errors import DistqError

Message = dict[str, Any]

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}
_KINDS = {dict: "an object", list: "a list", bool: "true or false", bytes: "bytes"}


class Unusable(Exception):
    """A sound record that gives no text. Such records are counted by this reason."""


@dataclass(frozen=True)
class Chat:
    """bare: its text for a model without a template, where the record has one."""

    messages: list[Message]
    tools: list[Any] | None = None
    bare: str | None = None

    def __len__(self) -> int:
        return sum(len(message["content"]) for message in self.messages)


def understand(value: object, field: str | None, where: str) -> str | Chat:
    content = value if isinstance(value, str) else _content(value, field, where)
    if isinstance(content, Chat):
        if not any(m["content"].strip() or "tool_calls" in m for m in content.messages):
            raise Unusable("empty")
    elif not content or content.isspace():
        raise Unusable("empty")
    return content


def _content(value: object, field: str | None, where: str) -> str | Chat:
    if not isinstance(value, dict):
        raise _wrong(where, "a record", value, 'an object like {"text": "..."}')
    if not records.has_shape(value, field):
        raise records.no_field(where, value, field)
    names = set(map(records.plain, value))
    for shape in filter(names.issuperset, records.shapes(field)):
        found = [_get(value, name, where) for name in shape]
        # Tables give every row every column, so an empty one says nothing of the shape.
        if None in found or not any(item not in ("", []) for item in found):
            continue
        if len(shape) == 2:
            return _exchange(shape, value, where)
        if shape[0] in records.CHATS or _is_turns(found[0]):
            return _chat(_array(found[0], shape[0], where), value, where)
        return _spoken(found[0], where, shape[0])
    return ""


def _is_turns(value: object) -> bool:
    """Whether it is a list of messages, and not of one message's parts."""
    return isinstance(value, list) and not all(
        isinstance(part, str) or (isinstance(part, dict) and "type" in part and "role" not in part)
        for part in value
    )


def _exchange(names: tuple[str, ...], record: Message, where: str) -> Chat:
    """names: of the fields with what is asked, and with the answer."""
    asked, answer = (_get(record, name, where) for name in names)
    if isinstance(asked, str) and names != ("prompt", "completion"):
        more = (_get(record, name, where) for name in records.CONTEXTS if name != names[0])
        asked = "\n\n".join([asked, *(text for text in more if text and isinstance(text, str))])
    before, after = (
        [_message(turn, where) for turn in side]  # type: ignore[attr-defined]
        if _is_turns(side)
        else [{"role": role, "content": side}]
        for role, side in (("user", asked), ("assistant", answer))
    )
    # A chosen answer often comes as the whole chat, with the prompt in it again.
    repeats = names[1] == "chosen" and any(turn["role"] == "user" for turn in after)
    chat = _chat(after if repeats else before + after, record, where)
    if not (isinstance(asked, str) and isinstance(answer, str)):
        return chat
    gap = "" if asked[-1:].isspace() or answer[:1].isspace() else "\n"
    return Chat(chat.messages, chat.tools, asked + gap + answer)


def _chat(turns: list[Any], record: Message, where: str) -> Chat:
    messages = [_message(turn, where) for turn in turns]
    system = _get(record, "system", where)
    if system and isinstance(system, str) and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _get(record, "tools", where)
    return Chat(messages, _without_nulls(_array(tools, "tools", where)) or None if tools else None)


def _message(turn: object, where: str) -> Message:
    if not isinstance(turn, dict):
        raise _wrong(where, "a message", turn, 'an object with "role" and "content"')
    names = set(map(records.plain, turn))
    message = {records.plain(name): item for name, item in _without_nulls(turn).items()}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or not names & {"content", "value", "tool_calls", "function_call"}:
        raise DistqError(
            f'{where}: a message lacks "role" and "content", or "from" and "value" '
            f"(found {', '.join(map(records.quoted, list(turn)[:12]))}). Rename its fields."
        )
    role = records.plain(role)
    parts = message.pop("content", None)
    parts = message.pop("value", "") if parts in (None, "", []) else parts
    if isinstance(parts, list):
        thoughts = [part for part in parts if isinstance(part, dict) and "thinking" in part]
        if thoughts:
            message["reasoning_content"] = _spoken([part["thinking"] for part in thoughts], where)
            parts = [part for part in parts if part not in thoughts]
    content = _spoken(parts, where)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":  # ShareGPT's form of a call
        role, calls, content = "assistant", content, ""
    if calls:
        calls = records.parse_json(calls, where) if isinstance(calls, str) else calls
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, where) for call in calls]
    return message | {"role": _ROLES.get(role, role), "content": content}


def _call(call: object, where: str) -> Message:
    """Templates take arguments as an object, where OpenAI's logs hold a string of JSON."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and "name" in function):
        raise DistqError(f'{where}: a tool call has no "name". Mend or remove the record.')
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        with contextlib.suppress(DistqError):  # a model may well have written bad JSON
            arguments = records.parse_json(arguments, where)
    records.measure(arguments, where)
    named = {"id": call["id"]} if "id" in call else {}
    function = {"name": str(function["name"]), "arguments": arguments}
    return named | {"type": "function", "function": function}


def _spoken(content: object, where: str, name: str = "content") -> str:
    if not isinstance(content, list):
        return _text(content, name, where)
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if None in parts:
        raise Unusable("with a part that is not text, such as an image")
    return "\n".join(_text(part, name, where) for part in parts)


def _text(value: object, name: str, where: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _wrong(where, records.quoted(name), value, "text")
    return str(value)


def _array(value: object, name: str, where: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # as a table's cell holds it
        value = records.parse_json(value, where)
        records.measure(value, where)
    if not isinstance(value, list):
        raise _wrong(where, records.quoted(name), value, "a list")
    return value


def _get(record: Message, name: str, where: str) -> object:
    found = [item for key, item in record.items() if records.plain(key) == name]
    found = [item for item in found if item is not None]
    if len(found) > 1:
        raise DistqError(
            f"{where}: two fields are named {records.quoted(name)}, but for letter case. "
            "Rename one."
        )
    return found[0] if found else None


def _without_nulls(value: Any) -> Any:
    """Arrow fills in the fields that only other rows have, and templates test for their names."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _wrong(where: str, what: str, value: object, wanted: str) -> DistqError:
    kind = "null" if value is None else _KINDS.get(type(value), records.quoted(value))
    return DistqError(
        f"{where}: {what} is {kind}, not {wanted}. Mend the record, or pass another --text-field."
    )
