"""The line between the coordinators of a job on several nodes. Node 0 decides, and tells the others.

The kernel probes an idle line, so a lost node is noticed with no heartbeat of ours.
"""

import json
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from csrun.errors import UserError

JOIN_SECONDS = 600  # a node may first have to fetch its image
LOST_AFTER_SECONDS = 15
_GREETING_SECONDS, _MAX_MESSAGE_BYTES = 5, 2**26


class Dismissed(Exception):
    """Node 0 has ended well, so this node has nothing more to do."""


@dataclass(eq=False)
class _Line:
    socket: socket.socket
    name: str  # of the node at its other end
    unread: bytearray = field(default_factory=bytearray)

    def __post_init__(self) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 1),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, 1000 * LOST_AFTER_SECONDS),
        ):
            self.socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: Any) -> None:
        with suppress(OSError):  # the loss is reported when the line is next read
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        try:
            if not (data := self.socket.recv(2**20)) or len(self.unread) > _MAX_MESSAGE_BYTES:
                raise ConnectionResetError
            *lines, self.unread = (self.unread + data).split(b"\n")
            return [dict(json.loads(line)) for line in lines]
        except (ConnectionResetError, ValueError, TypeError, RecursionError):
            cause = "its processes ended"
        except OSError:
            cause = f"nothing has reached it for {LOST_AFTER_SECONDS} s"
        raise UserError(f"Lost {self.name}: {cause}. Start the job again to go on from its last checkpoint.")


class Nodes:
    def __init__(self, node: int, count: int, lines: list[_Line]) -> None:
        self.node, self.count, self.lines = node, count, lines
        self.own_address: str = lines[0].socket.getsockname()[0]
        self.posted: dict[str, str] = {}  # what any node has made known to all
        self._orders: deque[dict[str, Any]] = deque()

    def tell(self, **message: Any) -> None:
        for line in self.lines:
            line.send(**message)

    def ask_main_to_stop(self) -> None:
        self.tell(stop=True)

    def hear(self) -> dict[str, Any]:
        """The next thing that node 0 tells."""
        while not self._orders:
            self.read(self.lines[0])
        return self._orders.popleft()

    def read(self, line: _Line) -> None:
        """Raises if the other node has ended."""
        for message in line.receive():
            if "failed" in message:
                raise UserError(f"The job failed on {line.name}: {message['failed']}")
            if "ended" in message:
                raise Dismissed
            if "stop" in message:
                signal.raise_signal(signal.SIGTERM)
            elif "post" not in message:
                self._orders.append(message)
            elif self.node:
                self.posted.update([message["post"]])
            else:
                self.post(*message["post"])

    def post(self, key: str, value: str) -> None:
        self.posted[key] = value
        self.tell(post=[key, value])


@contextmanager
def joined(node: int, count: int, host: str, port: int) -> Iterator[Nodes]:
    """However this node ends, the others hear of it."""
    with ExitStack() as stack:
        lines = [_call(node, count, host, port)] if node else _answer(count, host, port)
        for line in lines:
            stack.callback(_hang_up, line)
        nodes = Nodes(node, count, lines)
        try:
            yield nodes
        except Dismissed:
            return
        except Exception as error:
            nodes.tell(failed=str(error) if isinstance(error, UserError) else repr(error))
            raise
        finally:
            if not node:
                nodes.tell(ended=True)


def _answer(count: int, host: str, port: int) -> list[_Line]:
    """Listen only on the address that the job was given."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        server = socket.create_server(address, family=family)
    except OSError as error:
        raise UserError(
            f"Node 0 cannot listen on {host}:{port}: {error.strerror}. Check CSRUN_HEAD."
        ) from None
    lines: dict[int, _Line] = {}
    deadline = time.monotonic() + JOIN_SECONDS
    with server:
        while missing := [node for node in range(1, count) if node not in lines]:
            if not select.select([server], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise UserError(
                    f"Node {', '.join(map(str, missing))} did not join within {JOIN_SECONDS} s. Check that "
                    f"it started, and that it can reach {address[0]}:{port}."
                )
            connection, (caller, *_) = server.accept()
            connection.settimeout(_GREETING_SECONDS)
            try:
                (greeting,) = (line := _Line(connection, "")).receive()
                if greeting["node"] not in missing or greeting["count"] != count:
                    raise ValueError
                line.name = f"node {greeting['node']} ({greeting['name']}, {caller})"
            except (UserError, ValueError, KeyError):  # not one of this job's nodes
                connection.close()
            else:
                connection.settimeout(None)
                lines[greeting["node"]] = line
    return list(lines.values())


def _call(node: int, count: int, host: str, port: int) -> _Line:
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            connection = socket.create_connection((host, port), _GREETING_SECONDS)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Node {node} could not reach node 0 at {host}:{port} within {JOIN_SECONDS} s: {error}. "
                    "Check that it started, and that the network lets the nodes talk."
                ) from None
            time.sleep(0.2)
    connection.settimeout(None)
    line = _Line(connection, f"node 0 ({host})")
    line.send(node=node, count=count, name=socket.gethostname())
    return line


def _hang_up(line: _Line) -> None:
    """Closing with data unread would reset the line, and could cost the other end our last words."""
    with suppress(OSError):
        line.socket.recv(2**20, socket.MSG_DONTWAIT)
    line.socket.close()
