"""Offer tools to a model, and read its calls as a server would."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from distq.errors import DistqError
from distq.generate.prompts import render
from distq.settings.generate import Request
from distq.sources.tokenizer import Tokenizer

Tool = dict[str, Any]
Call = tuple[str, dict[str, Any]]  # the tool's name, and the arguments

_OFFER = (
    "You can call these tools:\n<tools>{tools}</tools>\n\nTo call one, answer with nothing but\n"
    '<tool_call>[{{"name": "the tool", "arguments": {{"its parameter": "a value"}}}}]</tool_call>'
)
_ADDRESSED = re.compile(r"to=functions\.(\w+)")  # as gpt-oss names a tool


def tool(name: str, about: str, parameters: dict[str, str]) -> Tool:
    """parameters: by name, its type and then what it is."""
    properties = {
        key: dict(zip(("type", "description"), text.split(" ", 1), strict=True))
        for key, text in parameters.items()
    }
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {
        "type": "function",
        "function": {"name": name, "description": about, "parameters": schema},
    }


def asking(
    tokenizer: Tokenizer, question: str, tools: list[Tool], thinks: bool, remedy: str
) -> list[int]:
    """A user's turn. Tools go through the template, or into a system message if it has no place."""

    def rendered(messages: list[dict[str, str]], **options: object) -> str:
        config = json.dumps(options | {"enable_thinking": thinks})
        return render(
            tokenizer, Request(question, chat_template_config=config), messages, remedy=remedy
        )

    turn = [{"role": "user", "content": question}]
    text = rendered(turn, tools=tools) if tools else rendered(turn)
    if tools and tools[0]["function"]["name"] not in text:
        offer = _OFFER.format(tools=json.dumps(tools))
        try:
            text = rendered([{"role": "system", "content": offer}, *turn])
        except DistqError:  # some templates take no system message
            text = rendered([{"role": "user", "content": f"{offer}\n\n{question}"}])
    return list(tokenizer.encode(text, add_special_tokens=False))


def first_call(tokenizer: Tokenizer, answer: str, tools: list[Tool]) -> Call | None:
    """None if no call parses. mlx-lm's parser decides, for the models that it has one for."""
    answer = answer.rpartition("</think>")[2]
    if not tokenizer.has_tool_calling:
        return next(_calls_in_json(answer), None)
    _, opened, rest = answer.partition(tokenizer.tool_call_start)
    body = rest.partition(tokenizer.tool_call_end)[0] if tokenizer.tool_call_end else rest
    with contextlib.suppress(Exception):  # each parser fails in its own way
        found = tokenizer.tool_parser(body, tools) if opened else None
        return _as_call(found[0] if isinstance(found, list) else found)
    return None


def _calls_in_json(answer: str) -> Iterator[Call]:
    for start in (match.start() for match in re.finditer(r"\{", answer)):
        with contextlib.suppress(ValueError, RecursionError):
            found = json.JSONDecoder().raw_decode(answer, start)[0]
            addressed = _ADDRESSED.search(answer, 0, start)
            if call := (addressed[1], found) if addressed else _as_call(found):
                yield call


def _as_call(found: object) -> Call | None:
    if not isinstance(found, dict) or not isinstance(found.get("name"), str):
        return None
    arguments = found.get("arguments", found.get("parameters"))
    return (found["name"], arguments) if isinstance(arguments, dict) else None
