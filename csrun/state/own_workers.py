"""A loader that our workers cannot share, as of an IterableDataset, starts torch's."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader


def start_loader(loader: Iterable[Any]) -> Iterator[Any]:
    if not (isinstance(loader, DataLoader) and loader.num_workers):
        return iter(loader)
    initialise = loader.worker_init_fn
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # the workers inherit it
    try:
        loader.worker_init_fn = partial(_start_worker, initialise)
        return iter(loader)
    finally:
        loader.worker_init_fn = initialise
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
