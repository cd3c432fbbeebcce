"""Read Open MPI hostfiles as people type them, and `mlx.launch`'s JSON ones."""

import ipaddress
import json
import re
import socket
from dataclasses import dataclass, field, replace
from pathlib import Path

from distq.backend.addresses import addresses
from distq.calibration.files import read_text
from distq.errors import DistqError
from distq.settings import parse_size

_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.:-]*", re.ASCII)
_SLOTS = re.compile(r"(slots|max[-_]slots)=(\d{1,4})", re.ASCII | re.IGNORECASE)
_MEMORY = re.compile(r"(?:max[-_])?memory=(.*)", re.IGNORECASE)
_EXAMPLE = "Write one host a line, such as: studio.local slots=1 memory=96GB"


@dataclass(frozen=True)
class Host:
    """name: as ssh takes it. slots: how many ranks it runs. memory: the limit of each.

    rdma: by another host's name, the RDMA device that leads to it.
    """

    name: str
    slots: int = 1
    memory: str | None = None
    rdma: dict[str, str] = field(default_factory=dict, hash=False)


def is_local(host: Host) -> bool:
    name = host.name.rpartition("@")[2]
    own = ("localhost", socket.gethostname().lower().removesuffix(".local"))
    if name.lower().removesuffix(".local") in own:
        return True
    try:
        address = socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return False
    mine = (address.partition("/")[0] for _, address in addresses())
    return ipaddress.ip_address(address).is_loopback or address in mine


def read_hostfile(path: Path) -> list[Host]:
    """Hosts in the file's order. A host without `slots` gets one rank each time it is named.

    All names of this machine stand for one host, as do a name with and without its user.
    """
    if not path.is_file():
        raise DistqError(f"There is no hostfile {path}. {_EXAMPLE}")
    text = "".join(read_text(path))
    entries = _from_json(text, path) if text.lstrip()[:1] in ("[", "{") else _from_lines(text, path)
    hosts: dict[str, Host] = {}
    for host in entries:
        machine = "" if is_local(host) else host.name.rpartition("@")[2].lower()
        if earlier := hosts.get(machine):
            users = {name.partition("@")[0] for name in (earlier.name, host.name) if "@" in name}
            if machine and len(users) > 1:
                raise DistqError(f"{path} gives {machine} two users. Give it one.")
            if None not in (limits := {earlier.memory, host.memory}) and len(limits) > 1:
                raise DistqError(f"{path} gives {host.name} two memory limits. Give it one.")
            host = replace(
                host if machine and "@" in host.name else earlier,
                slots=earlier.slots + host.slots,
                memory=host.memory or earlier.memory,
            )
        hosts[machine] = host
    if not hosts:
        raise DistqError(f"{path} names no host. {_EXAMPLE}")
    return list(hosts.values())


def _from_lines(text: str, path: Path) -> list[Host]:
    hosts = []
    for number, line in enumerate(text.split("\n"), 1):
        line = re.sub(r"\s*=\s*", "=", line.partition("#")[0])
        words = re.sub(r"(?i)(memory=[\d.]+) (?=[kmgt]i?b?\b)", r"\1", line).split()
        if not words:
            continue
        if not _NAME.fullmatch(words[0]):
            raise DistqError(f"{path}, line {number}: {words[0]!r} is not a host. {_EXAMPLE}")
        if short := re.fullmatch(r"([^:]+):(\d+)", words[0]):  # as mpirun --host takes slots
            if any(word.lower().startswith("slots=") for word in words):
                raise DistqError(f"{path}, line {number} gives slots twice. {_EXAMPLE}")
            words[:1] = short[1], f"slots={short[2]}"
        slots, memory = 1, None
        for word in words[1:]:
            if limit := _MEMORY.fullmatch(word):
                memory = _size(limit[1], f"{path}, line {number}")
                continue
            setting = _SLOTS.fullmatch(word)
            if setting is None or int(setting[2]) == 0:
                raise DistqError(
                    f"{path}, line {number}: {word!r} is not slots=N or memory=SIZE. {_EXAMPLE}"
                )
            if setting[1].lower() == "slots":
                slots = int(setting[2])
        hosts.append(Host(words[0], slots, memory))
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
        memory = entry.get("memory")
        hosts.append(
            Host(name.strip(), 1, memory and _size(str(memory), f"{path}, entry {number}"))
        )
    for host, entry in zip(hosts, entries, strict=True):
        devices = entry.get("rdma") if isinstance(entry.get("rdma"), list) else []
        if len(devices) == len(hosts):
            host.rdma.update({peer.name: d for peer, d in zip(hosts, devices, strict=True) if d})
    return hosts


def _size(text: str, where: str) -> str:
    parse_size(text, f"{where}: the memory")
    return text
