"""The rendezvous, at which the supervisors of a multi-node job connect to node 0.

Node 0 listens on a free port and writes its address to a file in a shared folder. The other nodes read the
file and connect. This needs no DNS, fixed port or running launcher, so it works under any scheduler. The
job's command later listens on the same port, which the open connections keep reserved.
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

_LOST_AFTER_SEC = 20  # longer than the runtime's timeout, whose error is more informative
_REPLY_TIMEOUT_SEC = 5
_MAX_MESSAGE_BYTES = 4096


class CancelledBeforeStart(Exception):
    """The job was cancelled before its command started."""

    def __init__(self, status: int) -> None:
        self.status = status


@dataclass(eq=False)
class Connection:
    """A TCP connection to another node, carrying one JSON object per line."""

    socket: socket.socket
    name: str = ""  # the node at the other end

    def __post_init__(self) -> None:
        self.socket.settimeout(_REPLY_TIMEOUT_SEC)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _LOST_AFTER_SEC)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # a lost connection is noticed by the next receive
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """Return the next message, or an empty dict if the connection is lost."""
        try:
            with self.socket.makefile("rb", buffering=0) as stream:
                return dict(json.loads(stream.readline(_MAX_MESSAGE_BYTES)))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}


@dataclass(frozen=True)
class Rendezvous:
    """The settings that all nodes of a job need to find each other. Use it inside `signals_blocked`."""

    address_file: str
    nodes: int
    timeout_sec: int

    @classmethod
    def of(cls, job: Job, timeout_sec: int, *fallback_folders: Path) -> Self:
        """Put the address file in the working directory if it is writable, or else in another mount."""
        folders = [mount.path for mount in job.mounts if not mount.read_only]
        enclosing = [mount for mount in job.mounts if job.working_dir.is_relative_to(mount.path)]
        if not enclosing[-1].read_only:  # mounts are sorted, so the last is the innermost
            folders.insert(0, job.working_dir)
        for folder in (*folders, *fallback_folders):
            if folder.is_dir() and os.access(folder, os.W_OK):
                return cls(str(folder / f".{job.id}"), job.nodes, timeout_sec)
        raise UserError("A job on several nodes needs a folder that it can write. Add one with --mount-dirs.")

    def to_dict(self) -> dict[str, Any]:
        """Return the form that is sent to the nodes. Its keys are fixed, as they may run another release."""
        return {"note": self.address_file, "nodes": self.nodes, "patience_sec": self.timeout_sec}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(data["note"], data["nodes"], data["patience_sec"])

    def listen(self, address: str, name: str) -> tuple[list[Connection], str]:
        """On node 0, wait for the other nodes. Return their connections in order, and our HOST:PORT."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        token = os.urandom(16).hex()
        by_rank: dict[int, Connection] = {}
        try:
            with socket.create_server((address, 0), family=family) as server:
                port = server.getsockname()[1]
                with self._address_published(address=address, port=port, token=token, name=name):
                    for _ in self._poll(f"Not all {self.nodes} nodes called node 0 ({name}, {address})"):
                        by_rank |= _accept_all(server, token)
                        if len(by_rank) == self.nodes - 1:
                            break
        except OSError as error:
            task = f"listen on {address} and say so in {self.address_file}"
            raise UserError(f"Node 0 ({name}) cannot {task}: {error.strerror}.") from None
        head = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
        connections = [by_rank[rank] for rank in sorted(by_rank)]
        for node, connection in enumerate(connections, 1):
            connection.name = f"node {node} ({connection.name})"
            connection.send(node=node, head=head)
        return connections, head

    def connect(self, rank: int, name: str) -> tuple[Connection, int, str]:
        """Connect to node 0. Return the connection, this node's number and node 0's HOST:PORT."""
        for _ in self._poll(f"{name} found no address of node 0"):
            if server := self._read_address():
                break
        node_0, address, port = f"node 0 ({server['name']})", server["address"], server["port"]
        for _ in self._poll(f"{name} could not reach {node_0} at {address}:{port}"):
            with contextlib.suppress(OSError):
                connection = Connection(socket.create_connection((address, port), _REPLY_TIMEOUT_SEC), node_0)
                break
        connection.send(token=server["token"], rank=rank, name=name)
        for _ in self._poll(f"Not all {self.nodes} nodes called {node_0}"):
            if select.select([connection], [], [], 0)[0]:
                break
        if not (reply := connection.receive()):
            raise UserError(f"{name} lost {node_0} before the job began.")
        return connection, reply["node"], reply["head"]

    @contextlib.contextmanager
    def _address_published(self, **content: Any) -> Iterator[None]:
        with os.fdopen(os.open(self.address_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(content, file)
        try:
            yield
        finally:
            Path(self.address_file).unlink(missing_ok=True)

    def _read_address(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            # Listing the folder clears NFS's cached answer that the file is missing.
            os.scandir(Path(self.address_file).parent).close()
            return json.loads(Path(self.address_file).read_bytes())
        return {}

    def _poll(self, failure: str) -> Iterator[None]:
        """Yield once per attempt. Raise on a stop signal, or with the text `failure` at the timeout."""
        deadline = time.monotonic() + self.timeout_sec
        while time.monotonic() < deadline:
            yield
            if (number := next_signal(0.05)) == STOP_SIGNAL:
                raise CancelledBeforeStart(TERMINATED)
            if number and is_stop_signal(number):
                raise CancelledBeforeStart(status_of_signal(number))
        raise UserError(
            f"{failure} within {self.timeout_sec} s. Check that every node started, that they share "
            f"{Path(self.address_file).parent}, and that they can reach each other (see scheduler.network)."
        )


def _accept_all(server: socket.socket, token: str) -> dict[int, Connection]:
    """Accept the pending connections that present the right token, and return them by rank."""
    found = {}
    while select.select([server], [], [], 0)[0]:
        connection = Connection(server.accept()[0])
        if (hello := connection.receive()).get("token") == token:
            connection.name = hello["name"]
            found[hello["rank"]] = connection
        else:
            connection.socket.close()
    return found


def address_in(network: str) -> str:
    """Return this node's address on `network`, which is an interface or a range such as 10.1.0.0/16."""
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
    """Return the address that this node would use to reach the hosts, preferring one that is not loopback.

    Connecting a UDP socket looks up the route without sending anything. Resolving this node's own name would
    not work, since that often gives 127.0.1.1.
    """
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
