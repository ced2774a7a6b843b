"""A loader that our workers cannot share, as of an IterableDataset, starts torch's. Those use /dev/shm."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from csrun.errors import UserError
from csrun.system.torch_private import tree_leaves


def start_loader(loader: Iterable[Any]) -> Iterator[Any]:
    if not (isinstance(loader, DataLoader) and loader.num_workers):
        return iter(loader)
    initialise, collate = loader.worker_init_fn, loader.collate_fn
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # the workers inherit it
    try:
        loader.worker_init_fn = partial(_start_worker, initialise)
        loader.collate_fn = partial(_collate_and_share, collate)
        return _explained(iter(loader))
    finally:
        loader.worker_init_fn, loader.collate_fn = initialise, collate
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_worker(initialise: Callable[[int], None] | None, number: int) -> None:
    threading.Thread(target=_obey_the_parent, daemon=True).start()
    if initialise:
        initialise(number)


def _obey_the_parent() -> None:
    """A SIGTERM to the whole job must leave time to finish the step. The parent's own says that it exits."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)


def _collate_and_share(collate: Callable[[Any], Any], items: Any) -> Any:
    """Left to torch, a thread shares the batch. If that fails, the batch is dropped and awaited for ever."""
    batch = collate(items)
    for leaf in tree_leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            leaf.share_memory_()
    return batch


def _explained(batches: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except RuntimeError as error:
        if "</torch_" not in str(error) or "No space left" not in str(error):  # its files in /dev/shm
            raise
        raise UserError(
            "/dev/shm has no room for the batches of the data loader's workers. Raise container.shm_size in "
            "the site file, or lower the loader's prefetch_factor or num_workers. With 0 it needs no room."
        ) from None
