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
    for shape in records.shapes(field):
        found = [_get(value, name, where) for name in shape]
        # Tables give every row every column, so an empty one says nothing of the shape.
        if None in found or not any(item not in ("", []) for item in found):
            continue
        if len(shape) == 2:
            return _exchange(found[0], found[1], value, where)
        if shape[0] in ("messages", "conversations") or isinstance(found[0], list):
            return _chat(_array(found[0], shape[0], where), value, where)
        return _text(found[0], shape[0], where)
    return ""


def _exchange(prompt: object, completion: object, record: Message, where: str) -> Chat:
    turns: list[object] = []
    for role, name, side in (("user", "prompt", prompt), ("assistant", "completion", completion)):
        if isinstance(side, list):
            turns += side
        else:
            turns.append({"role": role, "content": _text(side, name, where)})
    chat = _chat(turns, record, where)
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        return chat
    gap = "" if prompt[-1:].isspace() or completion[:1].isspace() else "\n"
    return Chat(chat.messages, chat.tools, prompt + gap + completion)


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
    content = _spoken(message.pop("content", None) or message.pop("value", ""), where)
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


def _spoken(content: object, where: str) -> str:
    if not isinstance(content, list):
        return _text(content, "content", where)
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if None in parts:
        raise Unusable("with a part that is not text, such as an image")
    return "\n".join(_text(part, "content", where) for part in parts)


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
