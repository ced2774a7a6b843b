"""The store for weight streaming: memory-mapped files that hold the tensors that are not currently in use.

The kernel caches as much of the files as fits in the job's memory, and pages the rest in and out on demand.
"""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from csrun.errors import UserError
from csrun.runtime.shared_memory import SharedMemory, is_shared, move_to_shared_memory
from csrun.system import torch_private
from csrun.system.heap import return_freed_memory
from csrun.system.stalls import note_progress

_libc = ctypes.CDLL(None)


class WeightStore:
    """A set of unlinked files in `folder`. No file is created until something is stored."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: WeakSet[SharedMemory] = WeakSet()

    @property
    def is_used(self) -> bool:
        return bool(self._files)

    def new_file(self) -> SharedMemory:
        self._files.add(memory := SharedMemory(self._folder))
        return memory

    def place(self, tensor: Tensor) -> Tensor:
        """Return a copy of `tensor` in the store. Only the coordinator may call this."""
        self._state_file.evict()
        return_freed_memory()
        return self._state_file.append(tensor)

    def evict(self, prefetch: Iterable[Tensor] = ()) -> None:
        """Unmap the store's pages from this process, and start reading `prefetch` from the disk."""
        note_progress()
        for memory in self._files:
            memory.evict()
        for tensor in prefetch:
            start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
            size = tensor.data_ptr() + tensor.nbytes - start
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_WILLNEED)

    @contextmanager
    def receiving_weights(self, beyond_bytes: int) -> Iterator[None]:
        """Move the parameters created in this context to the store, once they exceed `beyond_bytes`."""
        in_memory: dict[int, nn.Parameter] = {}
        total_bytes = 0

        def receive(weight: nn.Parameter) -> nn.Parameter:
            nonlocal total_bytes
            if _is_ordinary(weight) and id(weight) not in in_memory and not is_shared(weight):
                in_memory[id(weight)] = weight
                total_bytes += weight.nbytes
            if total_bytes > beyond_bytes:
                # A weight that has aliases must move together with them, after the model is built.
                for key in [key for key in in_memory if not _has_aliases(in_memory[key])]:
                    move_to_shared_memory([in_memory.pop(key)], copy=self.place)
            return weight

        def deep_copy(weight: nn.Parameter, memo: dict[int, Any]) -> nn.Parameter:
            return receive(torch_deep_copy(weight, memo))

        torch_deep_copy = nn.Parameter.__deepcopy__  # nn.TransformerEncoder deep-copies its layers
        with (
            register_module_parameter_registration_hook(lambda _, __, weight: receive(weight)),  # type: ignore[arg-type]
            patch.object(nn.Parameter, "__deepcopy__", deep_copy),
        ):
            yield

    @cached_property
    def _state_file(self) -> SharedMemory:
        return self.new_file()


class TooLarge(UserError):
    """The weights that were created so far exceed the limit."""


@contextmanager
def weights_within(limit: int) -> Iterator[None]:
    """Stop a model's constructor with a clear error before its weights get the process killed for memory."""
    seen: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
    total_bytes = 0

    def count(_: nn.Module, __: str, weight: nn.Parameter) -> None:
        nonlocal total_bytes
        if id(weight) not in seen and weight.is_cpu and not nn.parameter.is_lazy(weight):
            seen[id(weight)] = weight
            total_bytes += weight.numel() * weight.itemsize
        if total_bytes > limit:
            raise TooLarge(
                f"The model's weights take over {limit / 2**30:.1f} GiB, which is all the memory that this "
                "job has. Check the sizes in the params, or train it on CSX, which can stream them."
            )

    with register_module_parameter_registration_hook(count):
        yield


def _is_ordinary(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.layout is torch.strided


def _has_aliases(weight: Tensor) -> bool:
    return torch_private.storage_use_count(weight) > 2  # the weight itself and the count's own handle make 2
