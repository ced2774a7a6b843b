"""Sums a stage's gradients over its data-parallel replicas on one node.

The replicas form a binomial tree. Each batch is passed down the tree, and the totals (the gradients and other
sums over a replica's micro-batches) are added on the way back up. Replica 0 then all-reduces them with the
other nodes, finishes the batch, and updates the weights, which all of the node's replicas share.

    0 --+-- 1
        +-- 2 --- 3
        `-- 4 --+-- 5
                `-- 6 --- 7
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from csrun.distributed.allreduce import PIECE_BYTES, NodeAllReduce
from csrun.plan.wiring import Message, Slot
from csrun.runtime.reports import Stopwatch
from csrun.runtime.shared_memory import SharedMemory, aligned_bytes
from csrun.runtime.stream import BatchHeader, Semaphore, Stream


class ReplicaChannel:
    """What a replica shares with its parent in the tree."""

    def __init__(self, totals: SharedMemory) -> None:
        self.batches, self.done, self.totals = Stream(2), Semaphore(0), totals

    def close(self) -> None:
        for part in (self.batches, self.done, self.totals):
            part.close()


class LocalReduce:
    """One replica's part in the tree. For each batch, call `start`, run the micro-batches, then `reduce`."""

    def __init__(
        self,
        channels: list[ReplicaChannel],
        replica: int,
        peers: NodeAllReduce | None,
        evict: Callable[[], None],
    ) -> None:
        self.channel, self._is_root, self._peers, self._evict = channels[replica], replica == 0, peers, evict
        # A replica's parent has the same number with the lowest set bit cleared.
        self._children = [channels[n] for n in range(1, len(channels)) if n & (n - 1) == replica]
        self._totals: Message = ()
        self._buckets: list[Tensor] = []
        self._child_buckets: list[list[Tensor]] = [[] for _ in self._children]

    def start(
        self, header: BatchHeader, totals: Message, batch: Message = (), tensors: Sequence[Tensor] = ()
    ) -> None:
        """Start the children, and zero this replica's totals. Only the first stage passes on the batch."""
        # Allocate before the children write. If the file system cannot reserve space, libc writes zeros.
        if totals is not self._totals:
            self._totals, slots = totals, list(_as_buckets(totals))
            self._buckets = self.channel.totals.tensors(slots)
            self._child_buckets = [child.totals.tensors(slots) for child in self._children]
        for child in reversed(self._children):
            child.batches.send_batch(header, batch, tensors)
        for bucket in self._buckets:
            bucket.zero_()
            self._evict()

    def reduce(self, stopwatch: Stopwatch) -> None:
        """Add the children's totals to this replica's. Replica 0 ends with the totals of the whole batch.

        This also gathers per-sample results, since each replica leaves the other replicas' rows at zero.
        """
        for child, child_buckets in zip(self._children, self._child_buckets, strict=True):
            child.done.acquire()
            stopwatch.skip_wait()
            for bucket, child_bucket in zip(self._buckets, child_buckets, strict=True):
                bucket.add_(child_bucket)
                self._evict()
            stopwatch.lap("add up")
        if not self._is_root:
            self.channel.done.release()
        elif self._peers:
            for bucket in self._buckets:
                self._peers.all_reduce(bucket)
                self._evict()
                stopwatch.lap("add up")

    @property
    def waited(self) -> float:
        """Seconds spent waiting for the children and for other nodes."""
        for_children = sum(child.done.waited + child.batches.waited for child in self._children)
        return for_children + (self._peers.waited if self._peers else 0.0)


def _as_buckets(totals: Message) -> Iterator[Slot]:
    """Cover the memory of `totals` with a few flat tensors, which are faster to add than many small ones."""
    for dtype, slots in itertools.groupby(totals, lambda slot: slot.dtype):
        size, itemsize = sum(map(aligned_bytes, slots)), getattr(torch, dtype).itemsize
        for start in range(0, size, PIECE_BYTES):
            yield Slot((min(PIECE_BYTES, size - start) // itemsize,), (1,), dtype)
