import multiprocessing
import os
import signal
from contextlib import closing

import pytest
import torch
from torch.utils.data import DataLoader

from csrun.data.batch_source import BatchSource, Position
from csrun.data.input_workers import read_batches
from csrun.errors import UserError
from tests.trainer import toy


def read(workers, limit, repeat=True, **settings):
    loader = toy.loader({"size": 20, "batch_size": 3, "shuffle": True, "num_workers": workers, **settings})
    return list(read_batches(BatchSource(loader, 1, repeat=repeat), Position(0, 2), limit))


@pytest.mark.parametrize(("limit", "repeat", "count"), [(17, True, 17), (None, False, 5), (1, True, 1)])
def test_workers_give_the_batches_of_one_process(limit, repeat, count):
    expected, found = (read(workers, limit, repeat, noise=1.0) for workers in (0, 2))
    assert len(found) == count
    assert [position for position, _ in found] == [position for position, _ in expected]
    torch.testing.assert_close([b for _, b in found], [b for _, b in expected], rtol=0, atol=0)
    assert not multiprocessing.active_children()


def test_a_workers_exception_brings_its_traceback():
    with pytest.raises(UserError, match=r"(?s)toy\.py.*__getitem__.*bad sample"):
        read(2, 20, fails_at=7)
    assert not multiprocessing.active_children()


def test_a_worker_loads_prefetch_factor_batches_ahead():
    loaded = multiprocessing.Semaphore(0)
    loader = DataLoader(range(99), num_workers=1, prefetch_factor=50, collate_fn=lambda _: loaded.release())
    with closing(read_batches(BatchSource(loader, 1, repeat=True), Position(), None)) as batches:
        next(batches)
        assert all(loaded.acquire(timeout=30) for _ in range(50))


def test_a_killed_worker_is_reported():
    loader = DataLoader(range(8), num_workers=2, collate_fn=lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(UserError, match=r"input worker died \(exit code -9\)"):
        next(read_batches(BatchSource(loader, 1, repeat=True), Position(), None))
    assert not multiprocessing.active_children()
