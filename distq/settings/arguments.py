"""Check a Python call's arguments against its signature, and bring them to the annotated types."""

import collections.abc as abc
import inspect
import math
import os
import types
import typing
from collections.abc import Callable
from typing import Any

from distq.errors import UsageError, WrongArguments

# Any other text is a name or a path, which cannot hold a NUL or half of a surrogate pair.
_FREE_TEXT = ("prompt", "system_prompt", "prefill_response", "stop", "text")
_NAMES: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text",
}
_NAMES |= {type(None): "None", abc.Mapping: "a dictionary", abc.Callable: "a function"}


class _Misfit(Exception):
    pass


def checked(
    name: str, callee: Callable[..., Any], arguments: Any, keywords: dict[str, Any]
) -> dict[str, Any]:
    """The arguments by name. name: of the function, as the caller knows it."""
    signature = inspect.signature(callee)
    try:
        signature.bind_partial(*arguments, **keywords)  # so that a misspelling is named first
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise WrongArguments(f"{name}(): {error}. See help() for its arguments.") from None
    found = {}
    for key, value in given.items():
        kind = signature.parameters[key].annotation
        try:
            found[key] = value if key == "self" else _as(kind, _plain(value))
        except _Misfit:
            raise WrongArguments(
                f"{name}(): {key} cannot be {value!r:.60}. Give {_described(kind)}."
            ) from None
        if key not in _FREE_TEXT and not all(map(_is_a_name, _texts(found[key]))):
            raise UsageError(f"{name}(): {key} holds a character that no name can. Remove it.")
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's and MLX's
        return value.tolist()
    return list(value) if isinstance(value, abc.Iterator) else value


def _as(kind: Any, value: Any) -> Any:
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if value is None and type(None) in inner:
            return None
        for option in inner:
            try:
                return _as(option, value)
            except _Misfit:
                continue
    elif origin in (tuple, abc.Sequence):
        if isinstance(value, str) and inner[0] is str:
            return (value,)
        if isinstance(value, abc.Iterable) and not isinstance(value, str | bytes | abc.Mapping):
            return tuple(_as(inner[0], _plain(item)) for item in value)
    elif origin is bool:
        if value is None or (isinstance(value, int) and value in (0, 1)):
            return bool(value)
    elif origin in (int, float):
        if isinstance(value, int | float) and not 2**63 < abs(value) < math.inf:
            if origin is float:
                return value
            if float(value).is_integer():
                return int(value)
    elif origin is not os.PathLike and isinstance(value, origin):
        return value
    raise _Misfit


def _described(kind: Any) -> str:
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return ", or ".join(dict.fromkeys(map(_described, inner)))
    if origin in (tuple, abc.Sequence):
        return f"a list whose items are each {_described(inner[0])}"
    return _NAMES.get(origin, "a path")


def _texts(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, tuple) else [value]) if type(item) is str]


def _is_a_name(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False
