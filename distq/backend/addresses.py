"""The networks that several hosts have in common."""

import ipaddress
import socket
from collections.abc import Sequence

import psutil


def addresses() -> list[tuple[str, str]]:
    """(interface, address/prefix) of each IPv4 address on a link that is up."""
    stats = psutil.net_if_stats()
    return [
        (name, str(ipaddress.ip_interface(f"{entry.address}/{entry.netmask}")))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and entry.netmask and name in stats and stats[name].isup
    ]


def shared_subnets(hosts: Sequence[Sequence[str]]) -> list[str]:
    """Subnets on which each host has an address of its own; a docker bridge's is not."""
    by_host = [[ipaddress.ip_interface(address) for address in host] for host in hosts]
    shared = []
    for subnet in sorted({address.network for address in by_host[0]}, key=str):
        on_it = [{address.ip for address in host if address.network == subnet} for host in by_host]
        if all(on_it) and len(set().union(*on_it)) == sum(map(len, on_it)):
            shared.append(str(subnet))
    return shared
