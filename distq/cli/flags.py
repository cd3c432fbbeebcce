"""Declare flags from the settings classes, which hold every default."""

import argparse
import dataclasses
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from distq.errors import UsageError
from distq.settings import DEFAULT_TIMEOUT, LEAST_TIMEOUT, flag

Settings = TypeVar("Settings")
SIZE_FLAGS = ("bits", "target_bits", "target_size", "fit")
_NAMING_ONE = ("model", "source", "adapter_path", "draft_model", "upload_repo")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")


@dataclasses.dataclass(frozen=True)
class Several:
    """A list, where one value would do."""

    text: str


class _Once(argparse.Action):
    """Of a setting that is given twice the last holds. Of two models, neither is dropped."""

    def __call__(
        self, _: Any, options: argparse.Namespace, value: Any, name: str | None = None
    ) -> None:
        if (earlier := getattr(options, self.dest)) not in (None, value):
            if self.dest in _NAMING_ONE:
                raise UsageError(
                    f"{flag(self.dest)} is given twice, as {earlier} and as {value}, and takes "
                    "only one. Run the command once for each."
                )
            hint = " For several sizes, give it a list with commas." * (self.dest in SIZE_FLAGS)
            notice = f"{name} is given more than once, and the last holds.{hint}"
            options.notices = [*getattr(options, "notices", ()), notice]
        setattr(options, self.dest, value)


class Flags:
    """A titled group of flags, each of which sets the field of its name."""

    def __init__(
        self, parser: argparse.ArgumentParser, settings: type, title: str, about: str = ""
    ) -> None:
        self._group = parser.add_argument_group(title, textwrap.fill(about, 76) or None)
        self._defaults = {field.name: field.default for field in dataclasses.fields(settings)}

    def value(
        self, field: str, kind: Callable[[str], object], metavar: str, about: str, *aliases: str
    ) -> None:
        default = self._defaults[field]
        if default not in (None, dataclasses.MISSING):
            about += f" (default: {default})"
        self._group.add_argument(
            flag(field), *aliases, type=kind, metavar=metavar, help=about, action=_Once
        )

    def sizes(
        self, field: str, kind: Callable[[str], object], metavar: str, about: str, *aliases: str
    ) -> None:
        """As `value`, and it may take a list."""

        def one_or_several(text: str) -> object:
            return Several(text) if "," in text else kind(text)

        one_or_several.__name__ = kind.__name__  # for argparse's message
        self.value(field, one_or_several, metavar, about, *aliases)

    def values(self, field: str, metavar: str, about: str, *aliases: str) -> None:
        self._group.add_argument(
            flag(field), *aliases, action="append", metavar=metavar, help=about
        )

    def several(self, field: str, metavar: str, about: str) -> None:
        """As `values`, and one flag may also take many."""
        self._group.add_argument(
            flag(field), action="extend", nargs="+", metavar=metavar, help=about
        )

    def switch(self, field: str, about: str) -> None:
        self._group.add_argument(flag(field), action="store_true", help=about)

    def toggle(self, field: str, about: str) -> None:
        self._group.add_argument(flag(field), action=argparse.BooleanOptionalAction, help=about)

    def trust_remote_code(self) -> None:
        self.switch("trust_remote_code", "run Python code that comes with the model")


def add_json(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--json", action="store_true", help="print one JSON document; the rest goes to stderr"
    )


def add_timeout(parser: "argparse._ActionsContainer") -> None:
    def seconds(text: str) -> float:
        if not LEAST_TIMEOUT <= float(text) < 1e6:
            raise argparse.ArgumentTypeError(f"give {LEAST_TIMEOUT} seconds or more, below 1e6")
        return float(text)

    about = f"end the job within this time if a rank is lost (default: {DEFAULT_TIMEOUT})"
    parser.add_argument(
        "--timeout", type=seconds, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=about
    )


def early_timeout(arguments: Sequence[str] | None) -> float:
    """--timeout alone, which ranks need before they join. Errors are left to the full parser."""
    parser = Parser(add_help=False)
    add_timeout(parser)
    try:
        return float(parser.parse_known_args(arguments)[0].timeout)
    except UsageError:
        return DEFAULT_TIMEOUT


def fill(settings: type[Settings], options: argparse.Namespace) -> Settings:
    given = {}
    for field in dataclasses.fields(settings):  # type: ignore[arg-type]
        value = getattr(options, field.name)
        if value is not None:
            given[field.name] = tuple(value) if isinstance(value, list) else value
        elif field.default is dataclasses.MISSING:
            raise UsageError(f"{flag(field.name)} is required. Add it, or see --help.")
    return settings(**given)
