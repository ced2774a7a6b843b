"""A bounded ring of shared-memory slots from one process to another.

A slot holds all of one batch's messages, so the reader uses them where they lie until the batch ends.
"""

import mmap
import os
import select
import struct
import sys
import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from csrun.plan.wiring import Message
from csrun.runtime.shared_memory import SharedMemory


class BatchHeader(NamedTuple):
    key: int  # of the programs that take this batch, or one of the signals below
    route: int = 0  # the coordinator's number for the batch's route
    dropped: int = 0  # that of a route which no later batch takes
    epoch: int = 0  # the position after this batch
    batch: int = 0
    seed: int = 0  # of the model's random numbers
    timed_step: int = 0  # the step's number from 1, if it is measured for the timeline


END, DRAIN, REWOUND = -1, -2, -3
_HEADER = struct.Struct("7q")
MAX_MAPPED = 256  # pairs of a layout and a slot


class Semaphore:
    """For one taker, who collects all that has been given with a single system call."""

    def __init__(self, count: int) -> None:
        self._descriptor = os.eventfd(count)
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)
        self._collected = 0
        self.waited = 0.0

    def give(self) -> None:
        os.eventfd_write(self._descriptor, 1)

    def take(self) -> None:
        if not self._collected:
            start = time.perf_counter()
            # Unlike os.eventfd_read, this goes on waiting after a signal.
            self._collected = int.from_bytes(os.read(self._descriptor, 8), sys.byteorder)
            self.waited += time.perf_counter() - start
        self._collected -= 1

    def is_available(self) -> bool:
        return self._collected > 0 or bool(self._poll.poll(0))

    def close(self) -> None:
        os.close(self._descriptor)


class Stream:
    """The writer calls `claim`, then `send` for each message; the reader `open`, `receive` and `release`."""

    def __init__(self, depth: int) -> None:
        self._memories = [SharedMemory() for _ in range(depth)]
        self._headers = mmap.mmap(-1, depth * _HEADER.size)
        self._free, self._sent = Semaphore(depth), Semaphore(0)
        self._slot = -1
        self._mapped: dict[tuple[Hashable, int], list[list[Tensor]]] = {}
        self.send, self.receive, self.release = self._sent.give, self._sent.take, self._free.give
        self.has_message = self._sent.is_available

    def claim(self) -> None:
        self._free.take()
        self.open()

    def signal(self, key: int) -> None:
        """Send a header with nothing after it."""
        self.claim()
        self.header = BatchHeader(key)
        self.send()

    def open(self) -> None:
        self._slot = (self._slot + 1) % len(self._memories)

    def next_header(self) -> BatchHeader:
        """Open the next slot, and wait for its first message."""
        self.open()
        self.receive()
        return self.header

    @property
    def header(self) -> BatchHeader:
        return BatchHeader(*_HEADER.unpack_from(self._headers, self._slot * _HEADER.size))

    @header.setter
    def header(self, header: BatchHeader) -> None:
        _HEADER.pack_into(self._headers, self._slot * _HEADER.size, *header)

    def tensors(self, key: Hashable, messages: Sequence[Message]) -> list[list[Tensor]]:
        """The current slot as these messages. `key` names the layout, whose tensors are kept."""
        if (key, self._slot) not in self._mapped:
            if len(self._mapped) == MAX_MAPPED:
                self._mapped.clear()
            flat = iter(
                self._memories[self._slot].tensors([slot for message in messages for slot in message])
            )
            self._mapped[key, self._slot] = [[next(flat) for _ in message] for message in messages]
        return self._mapped[key, self._slot]

    @property
    def waited(self) -> float:
        """Seconds that this process has spent blocked on the stream."""
        return self._free.waited + self._sent.waited

    def close(self) -> None:
        for memory in self._memories:
            memory.close()
        self._free.close()
        self._sent.close()
