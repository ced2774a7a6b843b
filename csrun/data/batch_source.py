"""A DataLoader as a repeatable sequence of batches that can be resumed anywhere and sharded over workers."""

import copy
import hashlib
import itertools
import random
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from csrun.data.torch_workers import start_loader
from csrun.errors import UserError
from csrun.system import torch_private


@dataclass(frozen=True, order=True, slots=True)
class Position:
    """A place in the data. Both numbers count from 0."""

    epoch: int = 0
    batch: int = 0


MODEL_SEED = 1  # a last part for `seed_generators`, which makes the model's seeds differ from the data's


def derive_seed(*parts: int) -> int:
    """Hash several numbers into a 32-bit seed. The RNGs of torch and NumPy use no more bits than that."""
    packed = struct.pack(f"<{len(parts)}Q", *(part % 2**64 for part in parts))
    return int.from_bytes(hashlib.blake2s(packed, digest_size=4).digest(), "little")


def seed_generators(*parts: int) -> None:
    """Seed the global RNGs of torch, Python and NumPy."""
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def no_batch_error(epoch: int) -> UserError:
    return UserError(
        f"The data loader gave no batch in epoch {epoch + 1}. Check that the data set is not empty, holds at "
        "least one whole batch if the last is dropped, and can be read again."
    )


class BatchSource:
    """Wraps a loader so that each batch depends only on the seed and its position, whoever loads it.

    Example:
        source = BatchSource(loader, seed=1, repeat=True)
        for next_position, batch in source.read(Position(epoch=2, batch=40)):
            ...
    """

    def __init__(
        self, loader: Iterable[Any], seed: int, *, repeat: bool, batches_per_epoch: int | None = None
    ) -> None:
        self.loader = loader
        self.seed = seed
        self.repeat = repeat
        self.batches_per_epoch = batches_per_epoch
        generators = [getattr(part, "generator", None) for part in self._components()]
        self._generators = {g: g.get_state() for g in generators if isinstance(g, torch.Generator)}

    @property
    def is_indexed(self) -> bool:
        """Whether the loader is a plain map-style DataLoader, whose batches can be loaded independently."""
        loader = self.loader
        return (
            isinstance(loader, DataLoader)
            and type(loader).__iter__ is DataLoader.__iter__
            and not isinstance(loader.dataset, IterableDataset)
        )

    @property
    def requested_workers(self) -> int:
        """The number of input workers that the loader asks for. A non-indexed loader starts its own."""
        return getattr(self.loader, "num_workers", 0) if self.is_indexed else 0

    @property
    def prefetch_factor(self) -> int:
        """How many batches each input worker should load ahead."""
        return (getattr(self.loader, "prefetch_factor", None) or 0) if self.is_indexed else 0

    def read(
        self, start: Position, shard: int = 0, num_shards: int = 1, on_skip: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Position, Any]]:
        """Yield every `num_shards`-th batch from `start` on, each with the position that follows it.

        `on_skip` is called for each batch that has to be skipped to reach `start`.
        """
        load = self._make_load_function(shard, num_shards) if self.is_indexed else lambda batch: batch
        for position, item in itertools.islice(self._items(start, on_skip), shard, None, num_shards):
            seed_generators(self.seed, position.epoch, position.batch)
            yield Position(position.epoch, position.batch + 1), load(item)

    def set_epoch(self, epoch: int) -> None:
        for part in self._components():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _items(self, start: Position, on_skip: Callable[[], None]) -> Iterator[tuple[Position, Any]]:
        for generator, initial in self._generators.items():
            generator.set_state(initial)
        # If the shuffling carries state from epoch to epoch, the earlier epochs must be replayed.
        first = start.epoch if self._epochs_are_independent() else 0
        for epoch in itertools.count(first) if self.repeat else [0]:
            position = None
            for batch, item in enumerate(itertools.islice(self._epoch(epoch), self.batches_per_epoch)):
                position = Position(epoch, batch)
                if position >= start:
                    yield position, item
                else:
                    on_skip()
            if position is None:
                raise no_batch_error(epoch)

    def _epoch(self, epoch: int) -> Iterator[Any]:
        """Return the epoch's lists of sample indices if the loader is indexed, and otherwise its batches."""
        self.set_epoch(epoch)
        seed_generators(self.seed, epoch)
        loader: Any = self.loader
        if not self.is_indexed:
            if isinstance(loader, DataLoader) and self._epochs_are_independent():
                # Persistent workers would keep their copy of the data set, and never see `set_epoch`.
                torch_private.drop_persistent_workers(loader)
            return _in_seeded_blocks(start_loader(loader), 1, self.seed, epoch)
        # A DataLoader first draws a base seed. Do the same, so that its generator shuffles as it would there.
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        # Copy each list of indices, since a sampler may refill it before the batch is loaded.
        indices = map(
            copy.copy, itertools.islice(torch_private.index_sampler(loader), self.batches_per_epoch)
        )
        return _in_seeded_blocks(indices, 64, self.seed, epoch)

    def _components(self) -> list[Any]:
        """Return the objects that may have a `generator` or a `set_epoch` method."""
        names = ("dataset", "sampler", "batch_sampler")
        dataset, sampler, batch_sampler = (getattr(self.loader, name, None) for name in names)
        return [self.loader, dataset, sampler, batch_sampler, getattr(batch_sampler, "sampler", None)]

    def _epochs_are_independent(self) -> bool:
        if self._generators:
            return False
        if not self.is_indexed:  # replaying would load every batch again, so trust `set_epoch`
            return any(hasattr(part, "set_epoch") for part in self._components())
        sampler: Any = torch_private.index_sampler(self.loader)  # type: ignore[arg-type]
        if type(sampler) is BatchSampler:
            sampler = sampler.sampler
        is_stateless = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
        return is_stateless or getattr(sampler, "epochs_are_independent", False)

    def _make_load_function(self, shard: int, num_shards: int) -> Callable[[Any], Any]:
        loader: Any = self.loader
        seed = derive_seed(self.seed, shard)
        fetch = torch_private.sample_fetcher(loader)

        def load(indices: Any) -> Any:
            with torch_private.as_loader_worker(loader, shard, num_shards, seed):
                samples = fetch(indices)
            # Collate outside the block. Inside it, the default collate function would use /dev/shm.
            return loader.collate_fn(samples)

        if loader.num_workers and loader.worker_init_fn:
            with torch_private.as_loader_worker(loader, shard, num_shards, seed):
                loader.worker_init_fn(shard)
        return load


def _in_seeded_blocks(items: Iterator[Any], size: int, *seed: int) -> Iterator[Any]:
    """Read `size` items at a time with freshly seeded RNGs, so that other use of them changes no item."""
    for number in itertools.count():
        seed_generators(*seed, number, 0)
        block = list(itertools.islice(items, size))
        if not block:
            return
        yield from block
