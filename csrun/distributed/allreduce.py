"""Collectives between a stage and the same stage on the other nodes, on gloo."""

import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from csrun.distributed.nodes import LOST_AFTER_SECONDS, Nodes
from csrun.errors import UserError
from csrun.system import stalls

PIECE_BYTES = 2**25


class NodeAllReduce:
    """One stage's collectives. `waited` counts the seconds spent in them."""

    def __init__(self, nodes: Nodes, stage: int) -> None:
        self.node, self.waited = nodes.rank, 0.0
        with self._waiting():  # another node may still be compiling
            self._group = nodes.gloo_group(f"stage {stage}")
        self.waited = 0.0

    def all_reduce(self, tensor: Tensor) -> None:
        if tensor.dtype in (torch.bool, torch.int16):  # gloo lacks these, and only one node fills each row
            tensor = tensor.view(torch.uint8)
        with self._waiting():
            self._group.allreduce([torch.view_as_real(tensor) if tensor.is_complex() else tensor]).wait()

    def broadcast_number(self, number: int) -> int:
        """Return the number that node 0 gave."""
        self.broadcast(message := torch.tensor([number]))
        return int(message)

    def broadcast(self, flat: Tensor) -> None:
        """Overwrite a one-dimensional tensor with that of node 0."""
        for piece in flat.split(PIECE_BYTES):
            with self._waiting():
                self._group.broadcast([piece]).wait()

    def check_batch(self, key: int, storages: Iterable[Tensor]) -> None:
        """Raise if the batch differs from node 0's. Each node loads the whole batch for itself."""
        checksum = key % 2**32
        for storage in storages:
            checksum = zlib.crc32(storage.numpy(), checksum)  # type: ignore[arg-type]
        if self.broadcast_number(checksum) != checksum:
            raise UserError(
                f"Node {self.node} loaded another batch than node 0. Every node needs the same files in the "
                "same order, and a data set must draw from torch's, NumPy's or Python's global generator."
            )

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with stalls.waiting():
                yield
        except RuntimeError as error:
            time.sleep(LOST_AFTER_SECONDS + 5)  # the coordinator will report which node it was, and why
            raise UserError(f"The link between node {self.node} and the others failed: {error}") from None
        self.waited += time.perf_counter() - start
