"""How the supervisors of a job on several nodes find each other, whichever scheduler started them.

Node 0 listens, and leaves its address in a folder that the nodes share until all have called. That needs no
DNS, no agreed port and no launcher. The command then listens on the same port, which the lines keep reserved.
"""

import contextlib
import ipaddress
import json
import os
import select
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from csrun.errors import UserError
from csrun.launch.job.spec import TERMINATED, Job, status_of_signal
from csrun.launch.job.supervisor import STOP_SIGNAL, is_stop_signal, next_signal

_LOST_AFTER_SEC = 20  # longer than the engine waits, whose message says more
_REPLY_TIMEOUT_SEC = 5
_MAX_MESSAGE_BYTES = 4096


class CancelledBeforeStart(Exception):
    """A signal ended the wait for the other nodes."""

    def __init__(self, status: int) -> None:
        self.status = status


@dataclass(eq=False)
class Connection:
    socket: socket.socket
    name: str = ""  # of the node at its other end

    def __post_init__(self) -> None:
        self.socket.settimeout(_REPLY_TIMEOUT_SEC)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _LOST_AFTER_SEC)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # the loss shows when the line is next read
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """Empty if the other end is gone."""
        try:
            with self.socket.makefile("rb", buffering=0) as stream:
                return dict(json.loads(stream.readline(_MAX_MESSAGE_BYTES)))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}


@dataclass(frozen=True)
class Rendezvous:
    """Use it with the signals held."""

    note: str  # the file with node 0's address
    nodes: int
    patience_sec: int

    @classmethod
    def of(cls, job: Job, patience_sec: int, *spare_folders: Path) -> Self:
        writable = [mount.path for mount in job.mounts if not mount.read_only]
        holder = max((m for m in job.mounts if job.working_dir.is_relative_to(m.path)), key=lambda m: m.path)
        for folder in (*([] if holder.read_only else [job.working_dir]), *writable, *spare_folders):
            if folder.is_dir() and os.access(folder, os.W_OK):
                return cls(str(folder / f".{job.id}"), job.nodes, patience_sec)
        raise UserError("A job on several nodes needs a folder that it can write. Add one with --mount-dirs.")

    def host(self, address: str, name: str) -> tuple[list[Connection], str]:
        """On node 0: return the lines to the others, in order, and the HOST:PORT for the command."""
        family, token = socket.AF_INET6 if ":" in address else socket.AF_INET, os.urandom(16).hex()
        callers: dict[int, Connection] = {}
        try:
            with socket.create_server((address, 0), family=family) as server:
                port = server.getsockname()[1]
                with self._posted(address=address, port=port, token=token, name=name):
                    for _ in self._waiting(f"Not all {self.nodes} nodes called node 0 ({name}, {address})"):
                        callers |= _callers(server, token)
                        if len(callers) == self.nodes - 1:
                            break
        except OSError as error:
            raise UserError(
                f"Node 0 ({name}) cannot listen on {address} and say so in {self.note}: {error.strerror}."
            ) from None
        head = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
        lines = [callers[rank] for rank in sorted(callers)]
        for node, line in enumerate(lines, 1):
            line.name = f"node {node} ({line.name})"
            line.send(node=node, head=head)
        return lines, head

    def call(self, rank: int, name: str) -> tuple[Connection, int, str]:
        """On any other node: return its line to node 0, its number and the HOST:PORT for the command."""
        for _ in self._waiting(f"{name} found no address of node 0"):
            if note := self._read_note():
                break
        first = f"node 0 ({note['name']})"
        for _ in self._waiting(f"{name} could not reach {first} at {note['address']}:{note['port']}"):
            with contextlib.suppress(OSError):
                line = Connection(
                    socket.create_connection((note["address"], note["port"]), _REPLY_TIMEOUT_SEC), first
                )
                break
        line.send(token=note["token"], rank=rank, name=name)
        for _ in self._waiting(f"Not all {self.nodes} nodes called {first}"):
            if select.select([line], [], [], 0)[0]:
                break
        if not (answer := line.receive()):
            raise UserError(f"{name} lost {first} before the job began.")
        return line, answer["node"], answer["head"]

    @contextlib.contextmanager
    def _posted(self, **content: Any) -> Iterator[None]:
        with os.fdopen(os.open(self.note, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(content, file)
        try:
            yield
        finally:
            Path(self.note).unlink(missing_ok=True)

    def _read_note(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            os.scandir(Path(self.note).parent).close()  # or NFS would remember that the file was missing
            return json.loads(Path(self.note).read_bytes())
        return {}

    def _waiting(self, failure: str) -> Iterator[None]:
        deadline = time.monotonic() + self.patience_sec
        while time.monotonic() < deadline:
            yield
            if (number := next_signal(0.05)) == STOP_SIGNAL:
                raise CancelledBeforeStart(TERMINATED)
            if number and is_stop_signal(number):
                raise CancelledBeforeStart(status_of_signal(number))
        raise UserError(
            f"{failure} within {self.patience_sec} s. Check that every node started, that they share "
            f"{Path(self.note).parent}, and that they can reach each other (see scheduler.network)."
        )


def _callers(server: socket.socket, token: str) -> dict[int, Connection]:
    found = {}
    while select.select([server], [], [], 0)[0]:
        line = Connection(server.accept()[0])
        if (greeting := line.receive()).get("token") == token:
            line.name, found[greeting["rank"]] = greeting["name"], line
        else:
            line.socket.close()
    return found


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
