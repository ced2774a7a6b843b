"""One job on several nodes: a failure on any of them ends it on all, and node 0 has its exit status."""

import math
import select
import time
from collections.abc import Callable
from typing import Self

from csrun.errors import UserError
from csrun.launch.job.spec import exit_code_of
from csrun.launch.job.supervisor import print_notice
from csrun.launch.nodes.rendezvous import CancelledBeforeStart, Connection, Rendezvous

LINGER_SEC = 5  # for a command to notice the failure itself, and to say what it knows
_CLEANUP_SEC = 15


class NodeGroup:
    """This node's part. A job on one node has a crew with no lines."""

    def __init__(self, lines: list[Connection], node: int = 0, head: str | None = None) -> None:
        self._lines, self._node = lines, node
        self.variables = {"CSRUN_NODE": str(node), "CSRUN_HEAD": head} if head else {}
        self._failure, self._failed_status, self._failed_at = "", 0, math.inf
        self._has_stopped = False

    @classmethod
    def join(cls, meeting: Rendezvous | None, rank: int, name: str, own_address: Callable[[], str]) -> Self:
        """Rank 0 becomes node 0, and the others are numbered in order of rank."""
        if meeting is None:
            return cls([])
        if rank == 0:
            lines, head = meeting.host(own_address(), name)
            return cls(lines, 0, head)
        line, node, head = meeting.call(rank, name)
        return cls([line], node, head)

    def should_stop(self) -> bool:
        self._listen(0)
        self._has_stopped = time.monotonic() > self._failed_at + LINGER_SEC
        if self._has_stopped:
            print_notice(f"Stopping the job on node {self._node}: {self._failure}.")
        return self._has_stopped

    def leave(self, status: int, grace_sec: int) -> int:
        """Return the status of this node's command, or on node 0, once all have ended, that of the job."""
        if self._node:
            for line in self._lines:
                line.send(status=status)
        else:
            if status:
                self._fail(f"node 0 ended with status {status}", status)
            while self._lines and time.monotonic() < self._failed_at + LINGER_SEC + grace_sec + _CLEANUP_SEC:
                self._listen(1)
            if self._failure and not status and not self._has_stopped:
                print_notice(f"The job failed: {self._failure}.")
                return self._failed_status
        return self._failed_status if self._has_stopped else status

    def _listen(self, seconds: float) -> None:
        for line in select.select(self._lines, [], [], seconds)[0]:
            message = line.receive()
            if "failure" in message:
                self._fail(message["failure"], message["status"])
                continue
            self._lines.remove(line)
            line.socket.close()
            if not message:
                self._fail(f"{line.name} was lost", 1)
            elif message["status"]:
                self._fail(f"{line.name} ended with status {message['status']}", message["status"])

    def _fail(self, failure: str, status: int) -> None:
        """Only the first counts: it is the cause of the others."""
        if not self._failure:
            self._failure, self._failed_status, self._failed_at = failure, status, time.monotonic()
            for line in self._lines if self._node == 0 else []:
                line.send(failure=failure, status=status)


def run_in_group(join: Callable[[], NodeGroup], work: Callable[[NodeGroup], int], grace_sec: int) -> int:
    """Do this node's work, and let the others know how it ended, even if it could not begin."""
    crew = NodeGroup([])
    try:
        crew = join()
        code = exit_code_of(work(crew))
    except CancelledBeforeStart as dropped:
        code = exit_code_of(dropped.status)
    except UserError as error:
        print_notice(str(error))
        code = 2
    return crew.leave(code, grace_sec)
