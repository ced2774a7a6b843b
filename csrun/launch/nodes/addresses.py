"""The address at which other nodes can reach this one."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence

from csrun.errors import UserError


def address_in(network: str) -> str:
    """`network` is an interface's name, or a range such as 10.1.0.0/16."""
    import psutil

    found = [
        (name, ipaddress.ip_address(entry.address))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    ]
    for name, address in sorted(found, key=lambda pair: pair[1].version):
        if name == network or ("/" in network and address in ipaddress.ip_network(network, strict=False)):
            return str(address)
    listed = ", ".join(f"{name} ({address})" for name, address in found)
    raise UserError(
        f"scheduler.network is {network}, but {os.uname().nodename} has only {listed}. Name one of those."
    )


def address_towards(hosts: Sequence[str]) -> str:
    """Ask the routing table, and send nothing. This node's own name may well lead to 127.0.1.1."""
    found = []
    for host in hosts:
        with contextlib.suppress(OSError):
            family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                found.append(probe.getsockname()[0])
    if not found:
        raise UserError(
            f"{os.uname().nodename} knows no way to the job's other nodes ({', '.join(hosts)}). "
            "Set scheduler.network to the interface that joins them."
        )
    return min(found, key=lambda address: ipaddress.ip_address(address).is_loopback)
