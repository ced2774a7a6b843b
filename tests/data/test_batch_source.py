import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from csrun.data.batch_source import BatchSource, Position
from csrun.errors import UserError


class Noisy(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), torch.rand(())])


class Reshuffling(IterableDataset):
    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        return iter(torch.tensor(self.random.sample(range(100), 100)))


class ByEpoch(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.tensor(random.Random(self.epoch).sample(range(100), 100)))


class Refilling:
    """A batch sampler that shuffles its own list in place, and refills one batch."""

    def __init__(self):
        self.order, self.random, self.batch = list(range(96)), random.Random(0), []

    def __iter__(self):
        self.random.shuffle(self.order)
        for start in range(0, 96, 8):
            self.batch[:] = self.order[start : start + 8]
            yield self.batch


LOADERS = {
    "a sampler with state": lambda: DataLoader(range(96), batch_sampler=Refilling()),
    "shuffled": lambda: DataLoader(Noisy(), 8, shuffle=True),
    "its own generator": lambda: DataLoader(
        Noisy(), 8, shuffle=True, generator=torch.Generator().manual_seed(3)
    ),
    "weighted": lambda: DataLoader(Noisy(), 1, sampler=WeightedRandomSampler(range(100), 100)),
    "iterable with state": lambda: DataLoader(Reshuffling(), 8),
    "persistent workers": lambda: DataLoader(ByEpoch(), 2, num_workers=1, persistent_workers=True),
    "a list": lambda: list(torch.arange(100).split(8)),
}


def read(loader, count, start=None, *share):
    source = BatchSource(loader, 7, repeat=True)
    batches = (source.for_rank(*share) if share else source).read(start or Position())
    return [(position, batch.tolist()) for position, batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("name", LOADERS)
def test_any_position_and_any_sharing_give_the_unbroken_order(name):
    unbroken = read(LOADERS[name](), 150)
    resumed = [read(LOADERS[name](), 15, unbroken[119][0], share, 2) for share in range(2)]
    assert [item for pair in zip(*resumed, strict=True) for item in pair] == unbroken[120:]


def test_a_sampler_with_state_gives_the_batches_of_a_plain_loop():
    loader = LOADERS["a sampler with state"]()
    expected = [batch.tolist() for _ in range(3) for batch in loader]
    assert [batch for _, batch in read(LOADERS["a sampler with state"](), 36)] == expected


def test_each_sample_comes_once_an_epoch_in_a_new_order():
    batches = read(LOADERS["shuffled"](), 26)
    first, second = (
        [row[0] for _, batch in epoch for row in batch] for epoch in (batches[:13], batches[13:])
    )
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second


def test_a_loader_with_its_own_generator_keeps_the_order_of_a_plain_loop():
    plain = LOADERS["its own generator"]()
    expected = [batch[:, 0].tolist() for _ in range(3) for batch in plain]
    source = BatchSource(LOADERS["its own generator"](), 7, repeat=True)
    for _ in range(2):
        assert [
            batch[:, 0].tolist() for _, batch in itertools.islice(source.read(Position()), 39)
        ] == expected


def test_a_loader_that_runs_dry_is_named():
    with pytest.raises(UserError, match="no batch in epoch 2"):
        read(iter([torch.zeros(1)]), 2)
