"""Checks on a settings object, with messages that name its flags."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from distq.errors import UsageError


def parse_size(text: str, flag_name: str) -> int:
    """Bytes from text such as 14GB (powers of 1000) or 512MiB (powers of 1024)."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt])(i?)b?", text.strip().lower(), re.ASCII)
    if match is None:
        raise UsageError(f"{flag_name} {text} is not a size. Write it like 14GB or 512MiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def parse_duration(text: str, flag_name: str) -> float:
    """Seconds from text such as 8h, 90 min or 1h30m."""
    part = r"\s*(\d{1,9}(?:\.\d+)?) ?(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?\s*"
    parts = (
        re.findall(part, text.lower())
        if re.fullmatch(f"(?:{part})+", text.lower(), re.ASCII)
        else []
    )
    seconds = sum(
        float(count) * {"d": 86400, "h": 3600, "m": 60, "s": 1}[unit] for count, unit in parts
    )
    if not seconds:
        raise UsageError(f"{flag_name} {text} is not a length of time. Write it like 8h or 1h30m.")
    return seconds


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def require_one_of(settings: object, allowed: Collection[object], *fields: str) -> None:
    for field in fields:
        value = getattr(settings, field)
        if value is not None and value not in allowed:
            choices = ", ".join(map(str, allowed))
            raise UsageError(f"{flag(field)} {value} is not supported. Choose one of: {choices}.")


def require_at_least(settings: object, least: int, *fields: str) -> None:
    for field in fields:
        value = getattr(settings, field)
        if value is not None and not least <= value < 2**32:
            raise UsageError(f"{flag(field)} {value} is out of range. Give {least} to {2**32 - 1}.")


def require_text(settings: object, *fields: str) -> None:
    for field in fields:
        if getattr(settings, field) == "":
            raise UsageError(f"The {field.replace('_', ' ')} is empty. Give a value.")


def as_flags(settings: Any, skip: str = "") -> list[str]:
    """The flags that give these settings."""
    flags = []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value == field.default or field.name == skip:
            continue
        if isinstance(value, bool):
            flags.append(flag(field.name if value else f"no_{field.name}"))
        else:
            items = value if isinstance(value, tuple) else (value,)
            flags += [f"{flag(field.name)}={item}" for item in items]
    return flags
