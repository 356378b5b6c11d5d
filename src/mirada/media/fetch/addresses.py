"""Decides to which addresses a download may connect, under the setting allowed_media_domains."""

import socket
from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Not all versions of Python know these: protocol assignments, 6to4, documentation, and Azure's host agent.
_SPECIAL = tuple(
    map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20", "168.63.129.16/32"))
)


class CannotFetch(Exception):
    """Its text says why."""


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = IPv4Address(address.packed[-4:])
        elif address not in _UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _SPECIAL)


def allowed_addresses(host: str, hosts: Collection[str]) -> list[str]:
    """`host` is in lower case and ASCII. Only what it resolves to is judged, so its spelling does not matter."""
    if hosts and host not in map(_ascii, hosts):
        raise CannotFetch("its host is not in allowed_media_domains")
    found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not hosts and not all(map(is_public, addresses)):
        raise CannotFetch("its address is not public, and its host is not in allowed_media_domains")
    return addresses


def _ascii(host: str) -> str:
    return host if host.isascii() else host.encode("idna").decode()
