"""`--plan-for`: machines that are not here. Every rate here is assumed, and none measured."""

import re
from dataclasses import dataclass

from distq.errors import UsageError


@dataclass(frozen=True)
class Chip:
    """Per second, with the most GPU cores that the chip is sold with."""

    teraflop: float
    gigabytes: float


CHIPS = {
    "m1": Chip(2.6, 68),
    "m1-pro": Chip(5.3, 200),
    "m1-max": Chip(10.6, 400),
    "m1-ultra": Chip(21, 800),
    "m2": Chip(3.6, 100),
    "m2-pro": Chip(6.8, 200),
    "m2-max": Chip(13.6, 400),
    "m2-ultra": Chip(27, 800),
    "m3": Chip(3.5, 100),
    "m3-pro": Chip(6.4, 150),
    "m3-max": Chip(14, 400),
    "m3-ultra": Chip(28, 819),
    "m4": Chip(4.3, 120),
    "m4-pro": Chip(8.5, 273),
    "m4-max": Chip(17, 546),
    "m5": Chip(4.5, 153),
    "m5-pro": Chip(9, 307),
    "m5-max": Chip(18, 614),
    "m5-ultra": Chip(36, 1200),
    "m6": Chip(5.4, 170),
    "a18-pro": Chip(1.9, 60),
}
# Bytes a second, and the seconds of one way.
LINKS = {
    "wifi": (3e7, 3e-3),
    "ethernet": (1.15e8, 3e-4),
    "10gbe": (1.1e9, 1.5e-4),
    "thunderbolt": (2e9, 1e-4),
}
_MAC = re.compile(
    r"([am]\d+)[ -]?([a-z]*?) ?[: ] ?(\d{1,4}) ?gi?b(?: ?[x×*] ?([1-9]\d?))?", re.ASCII
)
_EXAMPLE = "Write it like 'm4-max:128GB x2, m2-pro:32GB, thunderbolt'"


@dataclass(frozen=True)
class Fleet:
    """macs: each one's chip and bytes of memory. link: None for one Mac."""

    macs: tuple[tuple[str, int], ...]
    link: str | None


def parse_fleet(text: str) -> Fleet:
    entries = [entry.strip().lower() for entry in text.split(",")]
    links, macs = [entry for entry in entries if entry in LINKS], list[tuple[str, int]]()
    for entry in (entry for entry in entries if entry not in LINKS):
        if (match := _MAC.fullmatch(entry)) is None or not int(match[3]):
            raise UsageError(
                f"--plan-for: '{entry}' is neither CHIP:MEMORY nor a link ({', '.join(LINKS)}). "
                f"{_EXAMPLE}."
            )
        if (chip := "-".join(filter(None, match.group(1, 2)))) not in CHIPS:
            raise UsageError(
                f"--plan-for: no rates are known for {chip}. Choose from: {', '.join(CHIPS)}."
            )
        macs += [(chip, int(match[3]) * 2**30)] * int(match[4] or 1)
    if not macs or len(links) > 1 or (len(macs) > 1 and not links):
        raise UsageError(
            f"--plan-for needs a Mac, or several and one link ({', '.join(LINKS)}). {_EXAMPLE}."
        )
    return Fleet(tuple(macs), links[0] if len(macs) > 1 else None)
