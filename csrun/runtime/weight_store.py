"""Weight streaming's store: memory-mapped files that hold all that no system is working on.

The kernel caches as much of them as the job has room for, and reads and writes the rest as it is needed.
"""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from csrun.runtime.shared_memory import SharedMemory, is_shared, share
from csrun.runtime.stalls import note_progress
from csrun.system import torch_private
from csrun.system.heap import return_freed_memory

_libc = ctypes.CDLL(None)


class WeightStore:
    """It makes no file until something is put into it."""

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
        """A copy in the store. Only the coordinator calls this."""
        self._state.evict()
        return_freed_memory()
        return self._state.append(tensor)

    def evict(self, coming: Iterable[Tensor] = ()) -> None:
        """This process is done with what it has touched. What is `coming` is read from the disk meanwhile."""
        note_progress()
        for memory in self._files:
            memory.evict()
        for tensor in coming:
            start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
            size = tensor.data_ptr() + tensor.nbytes - start
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_WILLNEED)

    @contextmanager
    def receiving_weights(self, beyond_bytes: int) -> Iterator[None]:
        """Once the parameters made meanwhile exceed this size, they move here, and so does each new one."""
        waiting: dict[int, nn.Parameter] = {}
        made = 0

        def receive(weight: nn.Parameter) -> nn.Parameter:
            nonlocal made
            if _is_ordinary(weight) and id(weight) not in waiting and not is_shared(weight):
                waiting[id(weight)] = weight
                made += weight.nbytes
            if made > beyond_bytes:
                # Moving would part a weight from its aliases; those move together when the model is whole.
                for key in [key for key in waiting if not _has_aliases(waiting[key])]:
                    share([waiting.pop(key)], copy=self.place)
            return weight

        def deep_copy(weight: nn.Parameter, memo: dict[int, Any]) -> nn.Parameter:
            return receive(usual_deep_copy(weight, memo))

        usual_deep_copy = nn.Parameter.__deepcopy__  # which is how nn.TransformerEncoder makes its layers
        with (
            register_module_parameter_registration_hook(lambda _, __, weight: receive(weight)),  # type: ignore[arg-type]
            patch.object(nn.Parameter, "__deepcopy__", deep_copy),
        ):
            yield

    @cached_property
    def _state(self) -> SharedMemory:
        return self.new_file()


def _is_ordinary(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.layout is torch.strided


def _has_aliases(weight: Tensor) -> bool:
    return torch_private.storage_use_count(weight) > 2  # the weight, and Python's handle
