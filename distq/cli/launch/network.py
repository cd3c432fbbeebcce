"""Pick the network for MPI. Left alone it uses all of them, Wi-Fi included."""

import ipaddress
from collections.abc import Callable, Sequence

from distq.backend.addresses import shared_subnets
from distq.cli.launch.remote import Site
from distq.errors import DistqError


def choose(
    sites: Sequence[Site],
    interface: str | None,
    measure: Callable[[str], float | None],
    say: Callable[[str], None],
) -> str | None:
    """The subnet to pin. `measure` gives one's slowest link in bytes a second, if it works."""
    if len(sites) == 1:
        return None
    subnets = shared_subnets([[address for _, address in site.addresses] for site in sites])
    if interface is not None:
        return _named(sites[0], interface, subnets)
    if not subnets:
        say("Note: the hosts share no subnet, so Open MPI chooses the routes.")
        return None
    if len(subnets) == 1:
        say(f"Network: {subnets[0]}, the only one that the hosts share.")
        return subnets[0]
    rates = {subnet: measure(subnet) or 0.0 for subnet in subnets}
    best = max(rates, key=rates.__getitem__)
    if not rates[best]:
        raise DistqError(
            f"The hosts answer over ssh, but MPI fails on each network they share "
            f"({', '.join(subnets)}). Allow Python and prted through their firewalls."
        )
    listed = ", ".join(f"{subnet} {rate / 1e6:.0f} MB/s" for subnet, rate in rates.items())
    say(f"Network: {best}, the fastest of: {listed}.")
    return best


def _named(first: Site, interface: str, subnets: list[str]) -> str:
    for name, address in first.addresses:
        subnet = str(ipaddress.ip_interface(address).network)
        if interface in (name, subnet) and subnet in subnets:
            return subnet
    raise DistqError(
        f"--interface {interface} is no network that all the hosts share. Give an interface of "
        f"this machine or a subnet; they share: {', '.join(subnets) or 'none'}."
    )
