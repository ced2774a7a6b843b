"""A DataLoader as a repeatable sequence of batches that can be entered anywhere and shared among workers."""

import hashlib
import itertools
import random
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from csrun.data.torch_workers import start_loader
from csrun.errors import UserError
from csrun.system import torch_private


@dataclass(frozen=True, order=True, slots=True)
class Position:
    epoch: int = 0
    batch: int = 0


def derive_seed(*parts: int) -> int:
    """A 32-bit seed, which is all that torch's and NumPy's generators read, from several numbers."""
    packed = struct.pack(f"<{len(parts)}Q", *(part % 2**64 for part in parts))
    return int.from_bytes(hashlib.blake2s(packed, digest_size=4).digest(), "little")


def seed_generators(*parts: int) -> None:
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class BatchSource:
    """Each batch is a function of the seed and its position, whichever process loads it."""

    def __init__(
        self, loader: Iterable[Any], seed: int, *, repeat: bool, batches_per_epoch: int | None = None
    ) -> None:
        self.loader = loader
        self.seed = seed
        self.repeat = repeat
        self.batches_per_epoch = batches_per_epoch
        generators = [getattr(part, "generator", None) for part in self._parts()]
        self._generators = {g: g.get_state() for g in generators if isinstance(g, torch.Generator)}

    @property
    def is_indexed(self) -> bool:
        """Whether a batch can be loaded without those before it, so that workers can share the work."""
        loader = self.loader
        return (
            isinstance(loader, DataLoader)
            and type(loader).__iter__ is DataLoader.__iter__
            and not isinstance(loader.dataset, IterableDataset)
        )

    @property
    def requested_workers(self) -> int:
        """How many of our workers the loader asks for. A loader that is not indexed starts its own."""
        return getattr(self.loader, "num_workers", 0) if self.is_indexed else 0

    def read(
        self, start: Position, share: int = 0, shares: int = 1, on_skip: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Position, Any]]:
        """Yield every `shares`-th batch from `start` on, each with the position that follows it."""
        load = self._indexed_loader(share, shares) if self.is_indexed else lambda batch: batch
        for position, item in itertools.islice(self._items(start, on_skip), share, None, shares):
            seed_generators(self.seed, position.epoch, position.batch)
            yield Position(position.epoch, position.batch + 1), load(item)

    def _items(self, start: Position, on_skip: Callable[[], None]) -> Iterator[tuple[Position, Any]]:
        for generator, initial in self._generators.items():
            generator.set_state(initial)
        # An order that carries state from one epoch to the next is rebuilt by replaying the earlier ones.
        first = start.epoch if self._order_follows_from_epoch() else 0
        for epoch in itertools.count(first) if self.repeat else [0]:
            position = None
            for batch, item in enumerate(itertools.islice(self._epoch(epoch), self.batches_per_epoch)):
                position = Position(epoch, batch)
                if position >= start:
                    yield position, item
                else:
                    on_skip()
            if position is None:
                raise UserError(
                    f"The data loader gave no batch in epoch {epoch + 1}. Check that the data set is not "
                    "empty, holds at least one whole batch if the last is dropped, and can be read again."
                )

    def _epoch(self, epoch: int) -> Iterator[Any]:
        """The epoch's lists of indices if the loader is indexed, otherwise its batches."""
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        seed_generators(self.seed, epoch)
        loader: Any = self.loader
        if not self.is_indexed:
            if isinstance(loader, DataLoader) and self._order_follows_from_epoch():
                torch_private.drop_persistent_workers(
                    loader
                )  # persistent workers would keep the data set of their first epoch
            return _in_seeded_blocks(start_loader(loader), 1, self.seed, epoch)
        # A DataLoader makes this draw first; making it too keeps the order that its own generator gives.
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        return _in_seeded_blocks(iter(torch_private.index_sampler(loader)), 64, self.seed, epoch)

    def _parts(self) -> list[Any]:
        parts = [
            self.loader,
            *(getattr(self.loader, name, None) for name in ("dataset", "sampler", "batch_sampler")),
        ]
        return [*parts, getattr(parts[-1], "sampler", None)]

    def _order_follows_from_epoch(self) -> bool:
        if self._generators:
            return False
        if any(hasattr(part, "set_epoch") for part in self._parts()):
            return True
        loader: Any = self.loader
        return (
            self.is_indexed
            and loader.batch_size is not None
            and type(loader.sampler) in (SequentialSampler, RandomSampler)
        )

    def _indexed_loader(self, share: int, shares: int) -> Callable[[Any], Any]:
        loader: Any = self.loader
        seed = derive_seed(self.seed, share)
        fetch = torch_private.sample_fetcher(loader)

        def load(indices: Any) -> Any:
            with torch_private.as_loader_worker(loader, share, shares, seed):
                samples = fetch(indices)
            # In a worker, the default collate function would put every batch in /dev/shm.
            return loader.collate_fn(samples)

        if loader.num_workers and loader.worker_init_fn:
            with torch_private.as_loader_worker(loader, share, shares, seed):
                loader.worker_init_fn(share)
        return load


def _in_seeded_blocks(items: Iterator[Any], size: int, *seed: int) -> Iterator[Any]:
    """Reseed before each block, so that random numbers drawn between items cannot change later ones."""
    for number in itertools.count():
        seed_generators(*seed, number, 0)
        block = list(itertools.islice(items, size))
        if not block:
            return
        yield from block
