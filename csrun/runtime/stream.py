"""Streams, which carry tensors between processes through shared memory, and the links between stages."""

import mmap
import os
import select
import struct
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from csrun.plan.wiring import Boundary, Message, Slot
from csrun.runtime.shared_memory import SharedMemory
from csrun.system.stalls import note_progress, note_waiting

# Markers, which a header carries in place of a program key.
END = -1  # there are no more batches for now
DRAIN = -2  # wait until every stage has finished the batches so far
REWOUND = -3  # the next batch is the first of the data
SKIP = -4  # this input worker has no batch in this round

LONG_WAIT_MS = 100
MAX_MAPPED = 256  # how many sets of tensors a stream caches, one for each program and buffer
_HEADER = struct.Struct("7qd")
_ONE_NUMBER = [(Slot((), (), "float64"),)]


class BatchHeader(NamedTuple):
    """Travels with a batch through all stages. The first stage fills in `seed` and `timed_step`."""

    key: int  # of the programs that run this batch, or a marker
    route: int = 0  # the number of the batch's `Route`
    evicted_route: int = 0  # a route that no later batch uses, or 0
    epoch: int = 0  # `epoch` and `batch` are the position of the next batch
    batch: int = 0
    seed: int = 0  # for the model's RNG
    timed_step: int = 0  # the step's number from 1 if it is timed for the timeline, else 0
    loss_denominator: float = 1.0  # the batch's weight in gradient accumulation


class Semaphore:
    """A semaphore that only one process acquires. One system call collects all releases so far."""

    # What this process does once a wait has gone on for LONG_WAIT_MS.
    on_long_wait: ClassVar[Callable[[], None] | None] = None

    def __init__(self, count: int) -> None:
        self._descriptor = os.eventfd(count)
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)
        self.collected = 0
        self.waited = 0.0

    def release(self) -> None:
        os.eventfd_write(self._descriptor, 1)

    def acquire(self) -> None:
        if not self.collected:
            start = time.perf_counter()
            note_waiting()
            if Semaphore.on_long_wait and not self._poll.poll(LONG_WAIT_MS):
                Semaphore.on_long_wait()
            # Unlike os.eventfd_read, os.read keeps waiting after a signal.
            self.collected = int.from_bytes(os.read(self._descriptor, 8), sys.byteorder)
            note_progress()
            self.waited += time.perf_counter() - start
        self.collected -= 1

    def is_available(self) -> bool:
        return self.collected > 0 or bool(self._poll.poll(0))

    def close(self) -> None:
        os.close(self._descriptor)


class Stream:
    """A ring of `depth` shared-memory buffers, with one writing and one reading process.

    A buffer holds a header and all messages of one batch, so the reader uses the tensors in place until the
    batch is done. `send` and `receive` copy nothing: they only signal that one more message is ready.

        writer                                  reader
        stream.begin_write()                    stream.begin_read()
        for message in stream.tensors(...):     for message in stream.tensors(...):
            ...  # fill its tensors                 stream.receive()
            stream.send()                           ...  # use its tensors
                                                stream.end_read()
    """

    def __init__(self, depth: int) -> None:
        self._buffers = [SharedMemory() for _ in range(depth)]
        self._headers = mmap.mmap(-1, depth * _HEADER.size)
        self._free, self._sent = Semaphore(depth), Semaphore(0)
        self._current = -1  # each process has its own
        self._mapped: dict[tuple[Hashable, int], list[list[Tensor]]] = {}
        self.send, self.receive, self.end_read = self._sent.release, self._sent.acquire, self._free.release
        self.has_message = self._sent.is_available

    def begin_write(self) -> None:
        """Wait until the next buffer is free, and move to it."""
        self._free.acquire()
        self._current = (self._current + 1) % len(self._buffers)

    def begin_read(self) -> None:
        """Move to the next buffer, without waiting for a message."""
        self._current = (self._current + 1) % len(self._buffers)

    def send_batch(self, header: BatchHeader, message: Message, tensors: Sequence[Tensor]) -> None:
        """Copy `tensors` into the next buffer, as its only message."""
        self.begin_write()
        for target, tensor in zip(self.tensors(header.key, [message])[0], tensors, strict=True):
            target.copy_(tensor.detach() if tensor.requires_grad else tensor)
        self.header = header
        self.send()

    def send_marker(self, marker: int) -> None:
        self.begin_write()
        self.header = BatchHeader(marker)
        self.send()

    def next_header(self) -> BatchHeader:
        """Move to the next buffer, wait for its first message, and return its header."""
        self.begin_read()
        self.receive()
        return self.header

    @property
    def header(self) -> BatchHeader:
        return BatchHeader(*_HEADER.unpack_from(self._headers, self._current * _HEADER.size))

    @header.setter
    def header(self, header: BatchHeader) -> None:
        _HEADER.pack_into(self._headers, self._current * _HEADER.size, *header)

    def tensors(self, key: Hashable, messages: Sequence[Message]) -> list[list[Tensor]]:
        """View the current buffer as the tensors of each of `messages`. The views are cached under `key`."""
        if (key, self._current) not in self._mapped:
            if len(self._mapped) == MAX_MAPPED:
                self._mapped.clear()
            slots = [slot for message in messages for slot in message]
            flat = iter(self._buffers[self._current].tensors(slots))
            self._mapped[key, self._current] = [[next(flat) for _ in message] for message in messages]
        return self._mapped[key, self._current]

    @property
    def writer_state(self) -> tuple[int, int]:
        """What another process needs to take over the writing."""
        return self._current, self._free.collected

    @writer_state.setter
    def writer_state(self, state: tuple[int, int]) -> None:
        self._current, self._free.collected = state

    @property
    def waited(self) -> float:
        """Seconds that this process has spent blocked on the stream."""
        return self._free.waited + self._sent.waited

    def close(self) -> None:
        for buffer in self._buffers:
            buffer.close()
        self._free.close()
        self._sent.close()


class Link:
    """The two streams between neighbouring stages: activations go forward, and gradients backward."""

    def __init__(self) -> None:
        # With two forward buffers, a stage can start a batch while the next stage finishes the previous one.
        self.forward, self.backward = Stream(2), Stream(1)

    def forward_tensors(self, key: int, boundary: Boundary, count: int) -> list[list[Tensor]]:
        """Return the forward messages of `count` micro-batches, followed by the setup's message."""
        return self.forward.tensors(key, [boundary.forward] * count + [boundary.setup])

    def backward_tensors(self, key: int, boundary: Boundary, count: int) -> list[list[Tensor]]:
        """Return the backward messages of `count` micro-batches, followed by the finish's message."""
        return self.backward.tensors(key, [boundary.backward or ()] * count + [boundary.finish or ()])

    def close(self) -> None:
        self.forward.close()
        self.backward.close()


def sum_over_stages(number: float, previous_link: Link | None, next_link: Link | None) -> float:
    """All-reduce a number over the stages. The sum travels to the first stage, and the total travels back."""
    total = number
    if next_link:
        total += _receive_number(next_link.backward)
    if previous_link:
        _send_number(previous_link.backward, total)
        total = _receive_number(previous_link.forward)
    if next_link:
        _send_number(next_link.forward, total)
    return total


def _send_number(stream: Stream, number: float) -> None:
    stream.begin_write()
    stream.tensors("number", _ONE_NUMBER)[0][0].fill_(number)
    stream.send()


def _receive_number(stream: Stream) -> float:
    stream.next_header()
    number = stream.tensors("number", _ONE_NUMBER)[0][0].item()
    stream.end_read()
    return number
