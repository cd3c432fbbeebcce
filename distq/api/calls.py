"""Signatures that tell the truth, and arguments that are checked against them at the call."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from distq.errors import WrongArguments, paths_explained
from distq.settings.arguments import checked
from distq.settings.checks import require_text

P = ParamSpec("P")
Settings = TypeVar("Settings")
Result = TypeVar("Result")
Owner = TypeVar("Owner")
Place = str | os.PathLike[str]
OnProgress = Callable[[int, int], bool | None]


def checking(function: Callable[P, Result]) -> Callable[P, Result]:
    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
        given = checked(function.__name__, function, arguments, keywords)
        with paths_explained():
            return cast(Callable[..., Result], function)(**given)

    return call


def taking(
    fields: Callable[P, Settings],
) -> Callable[[Callable[[Owner, Settings], Result]], Callable[Concatenate[Owner, P], Result]]:
    """Turns a method that takes settings into one that takes their fields."""

    def spread(
        method: Callable[[Owner, Settings], Result],
    ) -> Callable[Concatenate[Owner, P], Result]:
        @functools.wraps(method)
        def call(owner: Owner, /, *arguments: P.args, **keywords: P.kwargs) -> Result:
            given = checked(method.__name__, fields, arguments, keywords)
            with paths_explained():
                return method(owner, cast(Callable[..., Settings], fields)(**given))

        own = inspect.signature(method)
        parameters = [own.parameters["self"], *inspect.signature(fields).parameters.values()]
        vars(call)["__signature__"] = own.replace(parameters=parameters)
        return call

    return spread


def shown_as(
    call: Callable[P, Result], arguments_of: Callable[..., Any], work: Callable[..., Any]
) -> Callable[P, Result]:
    """Give a function the signature that `help` and `inspect` should show."""
    call.__name__ = call.__qualname__ = work.__name__.lstrip("_")
    call.__doc__, returns = work.__doc__, inspect.signature(work).return_annotation
    vars(call)["__signature__"] = inspect.signature(arguments_of).replace(return_annotation=returns)
    return call


def require_names(**given: object) -> None:
    require_text(SimpleNamespace(**given), *given)


def callable_with_two(callback: OnProgress | None) -> OnProgress | None:
    """Check a callback's arguments now, or a mistake would show only with the first chunk."""
    try:
        with contextlib.suppress(ValueError):  # some built-in functions do not tell
            callback and inspect.signature(callback).bind(0, 0)
    except TypeError:
        raise WrongArguments("on_progress must take two arguments: done, and total.") from None
    return callback
