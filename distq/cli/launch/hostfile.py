"""Read Open MPI hostfiles as people type them, and `mlx.launch`'s JSON ones."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from distq.calibration.files import read_text
from distq.errors import DistqError

_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.:-]*", re.ASCII)
_SLOTS = re.compile(r"(slots|max[-_]slots)=(\d{1,4})", re.ASCII | re.IGNORECASE)
_EXAMPLE = "Write one host a line, such as: studio.local slots=1"


@dataclass(frozen=True)
class Host:
    """name: as ssh takes it. slots: how many ranks it runs."""

    name: str
    slots: int = 1


def read_hostfile(path: Path) -> list[Host]:
    """Hosts in the file's order. A host without `slots` gets one rank each time it is named."""
    if not path.is_file():
        raise DistqError(f"There is no hostfile {path}. {_EXAMPLE}")
    text = "".join(read_text(path))
    entries = _from_json(text, path) if text.lstrip()[:1] in ("[", "{") else _from_lines(text, path)
    slots: dict[str, int] = {}
    for host in entries:
        slots[host.name] = slots.get(host.name, 0) + host.slots
    if not slots:
        raise DistqError(f"{path} names no host. {_EXAMPLE}")
    return [Host(name, count) for name, count in slots.items()]


def _from_lines(text: str, path: Path) -> list[Host]:
    hosts = []
    for number, line in enumerate(text.split("\n"), 1):
        words = re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()
        if not words:
            continue
        if not _NAME.fullmatch(words[0]):
            raise DistqError(f"{path}, line {number}: {words[0]!r} is not a host. {_EXAMPLE}")
        slots = 1
        for word in words[1:]:
            setting = _SLOTS.fullmatch(word)
            if setting is None or int(setting[2]) == 0:
                raise DistqError(f"{path}, line {number}: {word!r} is not slots=N. {_EXAMPLE}")
            if setting[1].lower() == "slots":
                slots = int(setting[2])
        hosts.append(Host(words[0], slots))
    return hosts


def _from_json(text: str, path: Path) -> list[Host]:
    remedy = 'Write it as mlx.launch does: [{"ssh": "studio.local"}, ...]'
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DistqError(f"{path} is not valid JSON: {error}. {remedy}") from error
    entries = document.get("hosts") if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise DistqError(f'{path} has no list of "hosts". {remedy}')
    hosts = []
    for number, entry in enumerate(entries, 1):
        name = entry.get("ssh") if isinstance(entry, dict) else None
        if not isinstance(name, str) or not _NAME.fullmatch(name.strip()):
            raise DistqError(f'{path}, entry {number}: "ssh" does not name a host. {remedy}')
        hosts.append(Host(name.strip()))
    return hosts
