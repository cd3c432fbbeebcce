"""The flags that choose text, which `quantize` and `verify` share."""

from distq.cli.flags import Flags


def add_data_flags(group: Flags) -> None:
    group.value("data", str, "SOURCE", "wikitext, self or a text file (default: wikitext, or self)")
