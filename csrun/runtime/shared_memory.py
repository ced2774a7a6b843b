"""Memory that the job's processes share.

It has no name and no place in /dev/shm, so a small /dev/shm cannot limit it, and it is freed when the
last process ends, however that happens.
"""

import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from csrun.errors import UserError
from csrun.plan.wiring import Slot

ALIGNMENT = 64


class SharedMemory:
    """Made before a fork; any process may then make it grow. With a folder, it is a nameless file there."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._mappings: list[mmap.mmap] = []
        self._allocated = self.used = 0
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
            else:
                self._file = os.fdopen(os.memfd_create("csrun"), "r+b", buffering=0)
        except OSError as error:
            raise self._refusal(error) from None

    def tensors(self, slots: Sequence[Slot], offset: int = 0) -> list[Tensor]:
        """Tensors that lie one after another from `offset` on."""
        self._reach(offset + sum(map(span, slots)))
        tensors = []
        for slot in slots:
            dtype, count = getattr(torch, slot.dtype), math.prod(slot.shape)
            flat = (
                torch.frombuffer(self._mappings[-1], dtype=dtype, count=count, offset=offset)
                if count
                else torch.empty(0, dtype=dtype)
            )
            tensors.append(_mark_shared(flat.as_strided(slot.shape, slot.strides)))
            offset += span(slot)
        return tensors

    def append(self, tensor: Tensor) -> Tensor:
        """A copy, after those that this process appended before."""
        slot = slot_for(tensor)
        (copy,) = self.tensors([slot], self.used)
        self.used += span(slot)
        return copy.copy_(tensor.detach())

    def evict(self) -> None:
        """Take the pages out of this process. They keep their contents, and come back when touched."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        """Tensors that are still in use keep their memory."""
        self._file.close()
        self._mappings = []

    def _reach(self, end: int) -> None:
        if end <= self._allocated:
            return
        descriptor = self._file.fileno()
        try:
            # This fails now, where a page with no room behind it would be a bus error later.
            os.posix_fallocate(descriptor, self._allocated, end - self._allocated)
            if not self._mappings or end > len(self._mappings[-1]):
                size = max(end, 2 * self._allocated)  # doubling, so that the mappings stay few
                os.posix_fallocate(descriptor, size - 1, 1)
                self._mappings.append(mmap.mmap(descriptor, size))
        except OSError as error:
            raise self._refusal(error) from None
        self._allocated = end

    def _refusal(self, error: OSError) -> UserError:
        if self._folder:
            return UserError(
                f"Cannot keep the weight store in {self._folder}: {error.strerror}. Set runconfig.store_dir "
                "to a folder that you may write to and that has room, best on a local disk."
            )
        return UserError(
            f"Cannot allocate shared memory: {error.strerror}. Give the job more memory, or raise its ulimit."
        )


def span(slot: Slot) -> int:
    return -(-math.prod(slot.shape) * getattr(torch, slot.dtype).itemsize // ALIGNMENT) * ALIGNMENT


def slot_for(tensor: Tensor) -> Slot:
    strides = torch.empty_like(tensor, device="meta").stride()
    return Slot(tuple(tensor.shape), strides, str(tensor.dtype).removeprefix("torch."))


def bytes_behind(tensor: Tensor) -> Tensor:
    """All of its storage, not copied."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def is_shared(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "is_csrun_shared")


def _mark_shared(tensor: Tensor) -> Tensor:
    """On the storage, since a tensor can be given other memory."""
    tensor.untyped_storage().is_csrun_shared = True  # type: ignore[attr-defined]
    return tensor


def _anonymous_copy(tensor: Tensor) -> Tensor:
    return _mark_shared(torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype).copy_(tensor))


def share(
    tensors: Iterable[Tensor], aliases: Iterable[Tensor] = (), copy: Callable[[Tensor], Tensor] | None = None
) -> None:
    """Move tensors to shared memory, in place. Those with one storage keep one, as do any `aliases`."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() and not is_shared(tensor):
            groups.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for alias in aliases:
        groups.get(alias.untyped_storage().data_ptr(), []).append(alias)
    for group in groups.values():
        new = (copy or _anonymous_copy)(bytes_behind(group[0])).untyped_storage()
        for tensor in group:
            tensor.data = tensor.new_empty(0).set_(
                new, int(tensor.storage_offset()), tensor.shape, tensor.stride()
            )
