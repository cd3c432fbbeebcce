"""`--sizes`: the checkpoints that one job makes, each named as its folder will end."""

import re
from collections.abc import Callable, Collection
from typing import Any

from distq.errors import UsageError

# By the setting that a size stands for: how it is written, how it is named, and its type.
_KINDS: dict[str, tuple[str, str, Callable[[str], object]]] = {
    "bits": (r"(\d{1,2}) ?(?:-?bits?)?", "{}bit", int),
    "target_bits": (r"(\d{1,2}(?:\.\d+)?) ?bpw", "{}bpw", float),
    "target_size": (r"(\d[\d.]* ?[kmgt]i?b?)", "{}", str),
    "fit": (r"fit-?(.+)", "fit{}", str),
}


def as_sizes(field: str, values: str) -> str:
    """The sizes that a list after --bits, --target-bits, --target-size or --fit stands for."""
    return ",".join(_KINDS[field][1].format(value.strip()) for value in values.split(","))


def parse_sizes(text: str, modes: Collection[str]) -> dict[str, dict[str, Any]]:
    """By name, the setting that makes each size."""
    found: dict[str, dict[str, Any]] = {}
    for entry in (entry.strip() for entry in text.split(",")):
        name, setting = (
            (entry.lower(), {"mode": entry.lower()}) if entry.lower() in modes else _one(entry)
        )
        if setting in found.values():
            raise UsageError(f"The sizes {text} hold {name} twice. Name it once.")
        found[name] = setting
    return found


def _one(entry: str) -> tuple[str, dict[str, Any]]:
    for field, (pattern, name, kind) in _KINDS.items():
        if match := re.fullmatch(pattern, entry, re.ASCII | re.IGNORECASE):
            value = match[1].replace(" ", "").upper().replace("I", "i")
            return name.format(value), {field: kind(value)}
    raise UsageError(
        f"'{entry}' is not a size. Write a list like --bits 3,4,6, or like "
        "--sizes 4bit,3.5bpw,14GB,fit24GB,mxfp4."
    )
