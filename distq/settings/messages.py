"""A chat's messages, with the content that is given in parts made plain."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from distq.errors import UsageError

Message = Mapping[str, Any]
_PARTS = 'Write each like {"type": "text", "text": "..."} or {"type": "image", "image": "a.jpg"}.'


def plain(messages: Sequence[Message]) -> tuple[list[Message], list[str | None]]:
    """Messages whose content is text, and their images: None for one that only marks its place."""
    found, images = list[Message](), list[str | None]()
    for message in messages:
        if not isinstance(message.get("role"), str) or "content" not in message:
            raise UsageError('Give the prompt as text, or as messages with "role" and "content".')
        content = message["content"]
        if isinstance(content, list | tuple):
            images += [_image(part) for part in content if _kind(part) == "image"]
            content = "".join(_text(part) for part in content if _kind(part) != "image")
        elif not isinstance(content, str) and (content is not None or message["role"] == "user"):
            raise UsageError(
                f"A message's content is {content!r:.60}. Give text, or a list of parts."
            )
        found.append({**message, "content": content})
    return found, images


def _kind(part: object) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return str(kind).removeprefix("input_").removeprefix("output_").removesuffix("_url")


def _text(part: Any) -> str:
    text = part.get("text") if _kind(part) == "text" else part
    if not isinstance(text, str):
        raise UsageError(f"{part!r:.60} is no part of a message that distq knows. {_PARTS}")
    return text


def _image(part: Any) -> str | None:
    place = next((part[key] for key in ("image", "path", "url", "image_url") if key in part), None)
    place = place.get("url", place) if isinstance(place, Mapping) else place
    if place is not None and not isinstance(place, str | os.PathLike):
        raise UsageError(f"An image is given as {place!r:.60}, not as a file's path. {_PARTS}")
    return None if place is None else os.fspath(place).removeprefix("file://")
