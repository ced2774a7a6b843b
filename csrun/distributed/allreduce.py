"""The stream between a stage and the same stage on the other nodes, on torch.distributed."""

import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from csrun.distributed.nodes import LOST_AFTER_SECONDS, Nodes
from csrun.errors import UserError
from csrun.runtime.shared_memory import bytes_behind
from csrun.system import torch_private

PIECE_BYTES = 2**25
_PATIENCE = timedelta(days=30)  # a slow node is no fault, and the coordinators notice a lost one


class Post(NamedTuple):
    """Asks the coordinator to make a value known on all nodes."""

    key: str
    value: str


class Lookup(NamedTuple):
    """The coordinator answers once some node has posted the key."""

    key: str


class _Rendezvous(dist.Store):
    """Gloo exchanges addresses through the coordinators. A TCPStore opens a port and waits on the DNS."""

    def __init__(self, coordinator: Connection, stage: int) -> None:
        super().__init__()
        self._coordinator, self._stage = coordinator, stage

    def set(self, key: str, value: Any) -> None:
        self._coordinator.send(Post(f"{self._stage}/{key}", value.hex()))

    def get(self, key: str) -> bytes:
        self._coordinator.send(Lookup(f"{self._stage}/{key}"))
        return bytes.fromhex(self._coordinator.recv())

    def wait(self, *_: Any) -> None:
        """`get` does."""


class NodeAllReduce:
    def __init__(self, nodes: Nodes, stage: int, coordinator: Connection) -> None:
        self.node, self.waited = nodes.node, 0.0
        self._rendezvous = _Rendezvous(coordinator, stage)
        with self._waiting():
            self._group = torch_private.gloo_group_on(
                nodes.own_address, self._rendezvous, nodes.node, nodes.count, _PATIENCE
            )
        self.waited = 0.0

    def add_up(self, tensor: Tensor) -> None:
        if tensor.dtype in (torch.bool, torch.int16):  # gloo lacks these, and only one node fills each row
            tensor = tensor.view(torch.uint8)
        with self._waiting():
            self._group.allreduce([torch.view_as_real(tensor) if tensor.is_complex() else tensor]).wait()

    def first_nodes(self, number: int) -> int:
        """The number that node 0 gave."""
        self._broadcast(message := torch.tensor([number]))
        return int(message)

    def copy_from_first_node(self, tensor: Tensor) -> None:
        for piece in bytes_behind(tensor).split(PIECE_BYTES):
            self._broadcast(piece)

    def check_batch(self, key: int, tensors: Iterable[Tensor]) -> None:
        """Each node loads the whole batch for itself, so nothing but this would show that they differ."""
        checksum = key % 2**32
        for tensor in tensors:
            checksum = zlib.crc32(bytes_behind(tensor).numpy(), checksum)  # type: ignore[arg-type]
        if self.first_nodes(checksum) != checksum:
            raise UserError(
                f"Node {self.node} loaded another batch than node 0. Every node needs the same files in the "
                "same order, and a data set must draw from torch's, NumPy's or Python's global generator."
            )

    def _broadcast(self, tensor: Tensor) -> None:
        with self._waiting():
            self._group.broadcast([tensor]).wait()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            time.sleep(LOST_AFTER_SECONDS + 5)  # the coordinator will know which node it was, and why
            raise UserError(f"The link between node {self.node} and the others failed: {error}") from None
        self.waited += time.perf_counter() - start
