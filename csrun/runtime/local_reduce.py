"""The processes that run the same stage in each of a node's systems.

System 0 leads. It hands each batch down a tree, and the sums over the micro-batches come back up it.
The leader alone then finishes the batch and updates the weights, which all of them share.

    0 --+-- 1
        +-- 2 --- 3
        `-- 4 --+-- 5
                `-- 6 --- 7
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from csrun.distributed.allreduce import PIECE_BYTES, NodeAllReduce
from csrun.plan.wiring import Message, Slot
from csrun.runtime.shared_memory import SharedMemory, span
from csrun.runtime.stopwatch import Stopwatch
from csrun.runtime.stream import BatchHeader, Semaphore, Stream


class ReplicaChannel:
    """What a system shares with its parent in the tree."""

    def __init__(self, totals: SharedMemory) -> None:
        self.orders, self.done, self.totals = Stream(2), Semaphore(0), totals

    def close(self) -> None:
        for part in (self.orders, self.done, self.totals):
            part.close()


class _Pieces(NamedTuple):
    own: list[Tensor]
    of_children: list[list[Tensor]]


class LocalReduce:
    def __init__(
        self, seats: list[ReplicaChannel], member: int, peers: NodeAllReduce | None, evict: Callable[[], None]
    ) -> None:
        self.seat, self._leads, self._peers, self._evict = seats[member], member == 0, peers, evict
        self._children = [seats[n] for n in range(1, len(seats)) if n & (n - 1) == member]
        self._totals: Message = ()
        self._pieces = _Pieces([], [[] for _ in self._children])

    def start(self, header: BatchHeader, totals: Message, batch: Message, tensors: list[Tensor]) -> None:
        """Set the children to work, and clear this system's totals. Only a first stage has a batch."""
        # Before the children write: where a file system cannot reserve room, libc writes zeros to get it.
        if totals is not self._totals:
            slots = list(_in_pieces(totals))
            own, *others = (seat.totals.tensors(slots) for seat in (self.seat, *self._children))
            self._totals, self._pieces = totals, _Pieces(own, others)
        for child in reversed(self._children):
            child.orders.claim()
            for place, tensor in zip(child.orders.tensors(header.key, [batch])[0], tensors, strict=True):
                place.copy_(tensor)
            child.orders.header = header
            child.orders.send()
        for piece in self._pieces.own:
            piece.zero_()
            self._evict()

    def add_up(self, watch: Stopwatch) -> None:
        """Makes the leader's totals those of the whole batch. Rows that a system did not take are zero."""
        own, of_children = self._pieces
        for child, theirs in zip(self._children, of_children, strict=True):
            child.done.take()
            watch.resume()
            for piece, other in zip(own, theirs, strict=True):
                piece.add_(other)
                self._evict()
            watch.lap("add up")
        if not self._leads:
            self.seat.done.give()
        elif self._peers:
            for piece in own:
                self._peers.add_up(piece)
                self._evict()
                watch.lap("add up")

    @property
    def waited(self) -> float:
        for_children = sum(child.done.waited + child.orders.waited for child in self._children)
        return for_children + (self._peers.waited if self._peers else 0.0)


def _in_pieces(totals: Message) -> Iterator[Slot]:
    """The same memory as a few flat tensors, which add up faster than many small ones."""
    for dtype, slots in itertools.groupby(totals, lambda slot: slot.dtype):
        size, item = sum(map(span, slots)), getattr(torch, dtype).itemsize
        for start in range(0, size, PIECE_BYTES):
            yield Slot((min(PIECE_BYTES, size - start) // item,), (1,), dtype)
