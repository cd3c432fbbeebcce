"""The networks that several hosts have in common."""

import ipaddress
import socket
from collections.abc import Sequence

import psutil


def own_addresses() -> list[str]:
    """This host's IPv4 addresses with their prefixes, such as 10.0.0.2/24. Not its loopback."""
    found = (
        ipaddress.ip_interface(f"{entry.address}/{entry.netmask}")
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET and entry.netmask
    )
    return sorted(str(address) for address in found if not address.is_loopback)


def shared_subnets(hosts: Sequence[Sequence[str]]) -> list[str]:
    """Subnets on which each host has an address of its own; a docker bridge's is not."""
    by_host = [[ipaddress.ip_interface(address) for address in host] for host in hosts]
    shared = []
    for subnet in sorted({address.network for address in by_host[0]}, key=str):
        on_it = [{address.ip for address in host if address.network == subnet} for host in by_host]
        if all(on_it) and len(set().union(*on_it)) == sum(map(len, on_it)):
            shared.append(str(subnet))
    return shared
