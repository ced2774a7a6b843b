"""Memory that the job's processes share.

The memory is anonymous. A small /dev/shm therefore cannot limit it, and the kernel frees it when the last
process ends, however that happens.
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
from csrun.system import torch_private

ALIGNMENT = 64


class SharedMemory:
    """A growable block of memory. Create it before a fork, after which any of the processes can grow it.

    With a `folder`, the memory is backed by an unlinked file in that folder.
    """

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
            raise self._user_error(error) from None

    def tensors(self, slots: Sequence[Slot], offset: int = 0) -> list[Tensor]:
        """View the memory from `offset` on as consecutive tensors, and grow it if necessary."""
        self._grow_to(offset + sum(map(aligned_bytes, slots)))
        tensors = []
        for slot in slots:
            dtype, count = getattr(torch, slot.dtype), math.prod(slot.shape)
            if count:
                flat = torch.frombuffer(self._mappings[-1], dtype=dtype, count=count, offset=offset)
            else:
                flat = torch.empty(0, dtype=dtype)
            tensors.append(_mark_shared(flat.as_strided(slot.shape, slot.strides)))
            offset += aligned_bytes(slot)
        return tensors

    def append(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` to just after what this process appended before, and return the copy."""
        slot = slot_for(tensor)
        (copy,) = self.tensors([slot], self.used)
        self.used += aligned_bytes(slot)
        return copy.copy_(tensor.detach())

    def evict(self) -> None:
        """Unmap the pages from this process. They keep their contents, and are paged in again on access."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        """Close the file. Tensors that are still in use stay valid."""
        self._file.close()
        self._mappings = []

    def _grow_to(self, end: int) -> None:
        if end <= self._allocated:
            return
        descriptor = self._file.fileno()
        try:
            # Reserve the space now. Otherwise a full disk or memory would cause a bus error later.
            os.posix_fallocate(descriptor, self._allocated, end - self._allocated)
            if not self._mappings or end > len(self._mappings[-1]):
                size = max(end, 2 * self._allocated)  # doubling keeps the number of mappings small
                os.posix_fallocate(descriptor, size - 1, 1)
                self._mappings.append(mmap.mmap(descriptor, size))
        except OSError as error:
            raise self._user_error(error) from None
        self._allocated = end

    def _user_error(self, error: OSError) -> UserError:
        if self._folder:
            return UserError(
                f"Cannot keep the weight store in {self._folder}: {error.strerror}. Set runconfig.store_dir "
                "to a folder that you may write to and that has room, best on a local disk."
            )
        return UserError(
            f"Cannot allocate shared memory: {error.strerror}. Give the job more memory, or raise its ulimit."
        )


def aligned_bytes(slot: Slot) -> int:
    size = math.prod(slot.shape) * getattr(torch, slot.dtype).itemsize
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def slot_for(tensor: Tensor) -> Slot:
    """Describe a dense tensor with the shape, dtype and memory format of `tensor`."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return Slot(tuple(tensor.shape), strides, str(tensor.dtype).removeprefix("torch."))


def bytes_behind(tensor: Tensor) -> Tensor:
    """View the tensor's whole storage as bytes."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def is_shared(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "is_csrun_shared")


def _mark_shared(tensor: Tensor) -> Tensor:
    """The mark is on the storage, because a tensor's storage can be replaced."""
    tensor.untyped_storage().is_csrun_shared = True  # type: ignore[attr-defined]
    return tensor


def _anonymous_copy(tensor: Tensor) -> Tensor:
    return _mark_shared(torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype).copy_(tensor))


def move_to_shared_memory(
    tensors: Iterable[Tensor], aliases: Iterable[Tensor] = (), copy: Callable[[Tensor], Tensor] | None = None
) -> None:
    """Give `tensors` shared storages, in place. Tensors that had the same storage still do afterwards.

    One of `aliases` moves only if it has the same storage as one of `tensors`. `copy` makes the shared copy
    of a storage's bytes, by default in anonymous memory.
    """
    groups: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() and not is_shared(tensor):
            groups.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for alias in aliases:
        groups.get(alias.untyped_storage().data_ptr(), []).append(alias)
    for group in groups.values():
        storage = (copy or _anonymous_copy)(bytes_behind(group[0])).untyped_storage()
        # A swap also moves the views that we cannot find, such as a `state_dict` that the script has kept.
        if not copy and torch_private.swap_memory(old := group[0].untyped_storage(), storage):
            _mark_shared(group[0])
            if not storage.resizable():  # a NumPy array may still point into the old memory
                old.csrun_old_memory = storage  # type: ignore[attr-defined]
            continue
        for tensor in group:
            tensor.data = tensor.new_empty(0).set_(
                storage, int(tensor.storage_offset()), tensor.shape, tensor.stride()
            )
