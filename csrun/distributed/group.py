"""The control plane of a job with several processes, on torch.distributed's stores."""

import json
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import DistError, Store

from csrun.errors import UserError

POLL_SECONDS = 0.02
PEER_TIMEOUT = timedelta(days=7)  # a peer may compile, save or evaluate for a long time


class MainEnded(Exception):
    """The main process has ended without a failure, so this process has nothing more to do."""


class Ending(NamedTuple):
    process: str
    failure: str  # empty if there was none


class Group:
    """The processes of one job: its CSX nodes (`Nodes`), or torchrun's ranks (`Ranks`).

    Rank 0 is the main process. It decides what to run, and sends JSON messages to the others:

        group.send(steps=[0, 100])  # in the main process
        group.receive()  # in each other process; returns {"steps": [0, 100]}

    A process reads from the store `inbox`, and writes to the stores `outboxes`, which its peers read. It
    waits by polling, because Python handles no signal during a blocking call to a store.
    """

    def __init__(self, rank: int, size: int, name: str, inbox: Store, outboxes: list[Store]) -> None:
        self.rank, self.size = rank, size
        self.name = name  # of this process, for error messages
        self.wants_to_stop = False
        self._inbox, self._outboxes = inbox, outboxes
        self._num_messages = 0

    def send(self, **message: Any) -> None:
        """Send a message from the main process to all the others."""
        self._num_messages += 1
        self._write(f"message {self._num_messages}", message)

    def receive(self) -> dict[str, Any]:
        """Wait for the main process's next message."""
        self._num_messages += 1
        key = f"message {self._num_messages}"
        while not self._inbox.check([key]):
            self.poll()
            time.sleep(POLL_SECONDS)
        return self._read(key)

    def ask_main_to_stop(self) -> None:
        """Ask the main process to save and stop. This only sets a flag, so a signal handler may call it."""
        self.wants_to_stop = True

    def poll(self) -> None:
        """Raise if another process has ended the job."""
        if ending := self.first_ending():
            if not ending.failure:
                raise MainEnded
            raise UserError(f"The job failed on {ending.process}: {ending.failure}")

    def announce_ending(self, error: BaseException | None = None) -> Ending:
        """Tell the peers that this process ends the job, with `error` if it has failed."""
        failure = ""
        if error:
            failure = str(error) if isinstance(error, UserError) else repr(error)
        self._write("ending", ending := Ending(self.name, failure))
        return ending

    def first_ending(self) -> Ending | None:
        return Ending(*self._read("ending")) if self._inbox.check(["ending"]) else None

    def _write(self, key: str, value: Any) -> None:
        """Append a line to the key. An append waits for no answer, so a lost peer cannot block it."""
        for outbox in self._outboxes:
            with suppress(DistError):  # the loss is reported when this process next waits
                outbox.append(key, json.dumps(value) + "\n")  # type: ignore[attr-defined]

    def _read(self, key: str) -> Any:
        """Return the first value that was written to the key."""
        return json.loads(self._inbox.get(key).splitlines()[0])
