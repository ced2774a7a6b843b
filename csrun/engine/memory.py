"""Memory that the job's processes share.

It has no name and no place in /dev/shm, so a small /dev/shm cannot limit it, and it is freed when the
last process ends, however that happens.
"""

import math
import mmap
import os
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from csrun.errors import UserError
from csrun.plan.wiring import Slot

ALIGNMENT = 64
_shared = WeakIdKeyDictionary()


class SharedMemory:
    """Made before a fork; any process may then make it grow."""

    def __init__(self) -> None:
        self._file = os.fdopen(os.memfd_create("csrun"), "r+b", buffering=0)
        self._mapping: mmap.mmap | bytes = b""

    def tensors(self, slots: Sequence[Slot], offset: int = 0) -> list[Tensor]:
        """Tensors that lie one after another from `offset` on."""
        end = offset + sum(map(span, slots))
        if end > len(self._mapping):
            try:
                os.posix_fallocate(self._file.fileno(), 0, end)  # fails now, not with a bus error later
                self._mapping = mmap.mmap(self._file.fileno(), end)
            except OSError as error:
                raise UserError(
                    f"Cannot allocate {end:,} bytes of shared memory: {error.strerror}. "
                    "Give the job more memory, or raise its ulimit."
                ) from None
        tensors = []
        for slot in slots:
            dtype, count = getattr(torch, slot.dtype), math.prod(slot.shape)
            flat = (
                torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=offset)
                if count
                else torch.empty(0, dtype=dtype)
            )
            tensors.append(flat.as_strided(slot.shape, slot.strides))
            offset += span(slot)
        return tensors

    def close(self) -> None:
        """Tensors that are still in use keep their memory."""
        self._file.close()
        self._mapping = b""


def span(slot: Slot) -> int:
    return -(-math.prod(slot.shape) * getattr(torch, slot.dtype).itemsize // ALIGNMENT) * ALIGNMENT


def slot_for(tensor: Tensor) -> Slot:
    strides = torch.empty_like(tensor, device="meta").stride()
    return Slot(tuple(tensor.shape), strides, str(tensor.dtype).removeprefix("torch."))


def is_shared(tensor: Tensor) -> bool:
    return tensor in _shared


def mark_shared(tensor: Tensor) -> Tensor:
    _shared[tensor] = True
    return tensor


def share(tensors: Iterable[Tensor], aliases: Iterable[Tensor] = ()) -> None:
    """Move tensors to shared memory, in place. Those with one storage keep one, as do any `aliases`."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() and not is_shared(tensor):
            groups.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for alias in aliases:
        groups.get(alias.untyped_storage().data_ptr(), []).append(alias)
    for group in groups.values():
        old = group[0].untyped_storage()
        new = torch.frombuffer(mmap.mmap(-1, old.nbytes()), dtype=torch.uint8).untyped_storage().copy_(old)
        for tensor in group:
            tensor.data = tensor.new_empty(0).set_(
                new, int(tensor.storage_offset()), tensor.shape, tensor.stride()
            )
            mark_shared(tensor)
