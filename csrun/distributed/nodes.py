"""Joins the nodes of a CSX job into a Group.

A call to a TCPStore hangs if the link to its host is cut. So each node serves its own inbox, and only writes
to those of its peers. It also keeps an idle TCP connection to each peer's store, which the kernel closes when
the peer ends or stops answering keepalive probes. Unlike a heartbeat, that never takes a busy node for lost.
"""

import json
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from csrun.distributed.group import PEER_TIMEOUT, POLL_SECONDS, Group, MainEnded
from csrun.errors import UserError
from csrun.system import torch_private

JOIN_SECONDS = 600  # a node may first have to fetch its image
LOST_AFTER_SECONDS = 15
_CONNECT_TIMEOUT = timedelta(seconds=60)


class Nodes(Group):
    """One coordinator on each node. Node 0's peers are all the others, and their only peer is node 0."""

    def __init__(self, node: int, count: int, host: str, port: int) -> None:
        self._connections: dict[str, socket.socket] = {}  # the idle ones, by the peer's name
        name = f"node 0 ({host})"
        if node == 0:
            inbox = _serve(host, port)
            self._head = inbox.host, port
            inbox.set("count", str(count))
            outboxes = [self._connect(*peer) for peer in _wait_for_other_nodes(inbox, count)]
        else:
            self._head = host, port
            outboxes = [head := self._connect(name, host, port)]
            inbox = _serve(self.own_address, 0)
            name = f"node {node} ({socket.gethostname()}, {self.own_address})"
            entry = json.dumps([name, inbox.host, inbox.port])
            is_expected = int(head.get("count")) == count
            if not is_expected or head.compare_set(f"node {node}", "", entry) != entry.encode():
                raise UserError(f"Node 0 is not waiting for node {node} of {count}. Check CSRUN_HEAD.")
        super().__init__(node, count, name, inbox, outboxes)

    @property
    def own_address(self) -> str:
        """The address at which the other nodes reach this one."""
        return next(iter(self._connections.values())).getsockname()[0]

    def gloo_group(self, name: str) -> Any:
        """Join the processes that give the same `name` on the other nodes. A forked worker may call this."""
        store = dist.PrefixStore(name, dist.TCPStore(*self._head, timeout=PEER_TIMEOUT))
        return torch_private.gloo_group_on(self.own_address, store, self.rank, self.size, PEER_TIMEOUT)

    def poll(self) -> None:
        """Also pass a request to stop on to node 0, and raise if a peer is lost."""
        if self.wants_to_stop:
            self._write("stop", True)
        if self._inbox.check(["stop"]):
            signal.raise_signal(signal.SIGTERM)
        super().poll()
        for name, connection in self._connections.items():
            if cause := _why_closed(connection):
                time.sleep(0.2)  # if the peer has announced its ending, let that arrive and report it instead
                super().poll()
                advice = "Start the job again to go on from its last checkpoint."
                raise UserError(f"Lost {name}: {cause}. {advice}")

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        del self._inbox  # stops its server

    def _connect(self, name: str, host: str, port: int) -> dist.Store:
        """Wait until the peer listens, and return its inbox."""
        deadline = time.monotonic() + JOIN_SECONDS
        while name not in self._connections:
            try:
                self._connections[name] = _idle_connection(host, port)
            except OSError as error:
                if time.monotonic() > deadline:
                    raise UserError(
                        f"Could not reach {name} at {host}:{port} within {JOIN_SECONDS} s: {error}. "
                        "Check that it started, and that the network lets the nodes talk."
                    ) from None
                time.sleep(0.2)
        return dist.TCPStore(self._connections[name].getpeername()[0], port, timeout=_CONNECT_TIMEOUT)


@contextmanager
def join_nodes(node: int, count: int, host: str, port: int) -> Iterator[Nodes]:
    """Wait for all nodes to start. However this node then ends, the others learn of it."""
    with torch_private.without_cpp_warnings():  # a TCPStore prints a C++ stack whenever it loses a peer
        try:
            nodes = Nodes(node, count, host, port)
        except dist.DistError as error:
            raise UserError(f"Node {node} lost another node while they were joining: {error}") from None
        try:
            yield nodes
        except MainEnded:
            pass
        except Exception as error:
            nodes.announce_ending(error)
            raise
        finally:
            if node == 0:
                nodes.announce_ending()
            nodes.close()


def _serve(host: str, port: int) -> dist.TCPStore:
    """Start a store that listens only on this address. By itself, a TCPStore would listen on all."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}. Check CSRUN_HEAD.") from None
    host, port, *_ = listener.getsockname()
    return dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())


def _wait_for_other_nodes(inbox: dist.TCPStore, count: int) -> list[tuple[str, str, int]]:
    """Return the name, address and port of each."""
    deadline = time.monotonic() + JOIN_SECONDS
    while missing := [str(node) for node in range(1, count) if not inbox.check([f"node {node}"])]:
        if time.monotonic() > deadline:
            raise UserError(
                f"Node {', '.join(missing)} did not join within {JOIN_SECONDS} s. Check that it started, "
                f"and that it can reach {inbox.host}:{inbox.port}."
            )
        time.sleep(POLL_SECONDS)
    return [json.loads(inbox.get(f"node {node}")) for node in range(1, count)]


def _idle_connection(host: str, port: int) -> socket.socket:
    connection = socket.create_connection((host, port), timeout=5)
    connection.setblocking(False)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * LOST_AFTER_SECONDS)
    return connection


def _why_closed(connection: socket.socket) -> str | None:
    """Return None while the idle connection is open."""
    try:
        connection.recv(1)
    except BlockingIOError:
        return None
    except ConnectionResetError:
        pass
    except OSError:
        return f"nothing has reached it for {LOST_AFTER_SECONDS} s"
    return "its processes ended"
