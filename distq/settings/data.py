"""Where text comes from, for `quantize` and `verify` alike."""

import math
import re
from dataclasses import dataclass

from distq.errors import UsageError
from distq.settings.checks import require_text

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
OPTIONS = ("weight", "field", "format", "quotes", "config", "split", "revision")
SCORING_WINDOWS, SCORING_LENGTH, PAPERS_LENGTH = 32, 512, 2048

_LAST_OPTION = re.compile(rf"(.*),\s*({'|'.join(OPTIONS)})\s*=([^,]*)", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One `--data NAME[,OPTION=VALUE]...`."""

    name: str
    weight: float = 1.0
    field: str | None = None
    format: str | None = None
    quotes: str | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """data: one source, or several to mix."""

    data: str | tuple[str, ...] | None = None
    text_field: str | None = None

    def __post_init__(self) -> None:
        self.check_data()

    def check_data(self) -> None:
        # One spelling for each meaning, as logs and fingerprints hold it.
        if self.data is not None and not isinstance(self.data, str):
            entries = tuple(self.data)
            object.__setattr__(self, "data", entries[0] if len(entries) == 1 else entries or None)
        require_text(self, "text_field")
        sources = self.sources
        if len(set(sources)) < len(sources):
            raise UsageError("--data names a source twice. Name it once, like NAME,weight=2.")
        if self.text_field is not None and not sources:
            raise UsageError("--text-field names a field of records. Give their --data too.")

    @property
    def sources(self) -> list[Source]:
        entries = (self.data,) if isinstance(self.data, str) else self.data or ()
        return [_parse(entry) for entry in entries]

    @property
    def samples_the_model(self) -> bool:
        return any(source.name == "self" for source in self.sources)

    @property
    def follows_the_papers(self) -> bool:
        """Whether `verify` was asked for WikiText, and nothing else."""
        return [source.name for source in self.sources] == ["wikitext"]


def _parse(entry: str) -> Source:
    name = entry
    options: dict[str, str] = {}
    while match := _LAST_OPTION.fullmatch(name):
        name, option, value = match[1], match[2].lower(), match[3].strip()
        if option in options or not value:
            raise UsageError(f"--data {entry}: give {option}= once, with a value.")
        options[option] = value
    if not name:
        raise UsageError("The data is empty. Give a value.")
    for option, allowed in (("format", FORMATS), ("quotes", ("on", "off"))):
        if options.get(option, allowed[0]) not in allowed:
            raise UsageError(f"--data {entry}: {option}= takes one of {', '.join(allowed)}.")
    try:
        weight = float(options.pop("weight", 1))
    except ValueError:
        weight = math.nan
    if not 0 < weight < 1e12:
        raise UsageError(f"--data {entry}: the weight must be a number above 0, like weight=0.5.")
    if options and name in ("wikitext", "self"):
        raise UsageError(f"--data {entry}: {name} takes no option but weight=. Remove the others.")
    return Source(name, weight, **options)
