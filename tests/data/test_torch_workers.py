"""Batches that are larger than /dev/shm. As a script, this file is the job."""

import itertools
import multiprocessing
import shutil
import subprocess

import torch
from torch.utils.data import DataLoader, IterableDataset

from csrun.data.batch_source import BatchSource, Position
from csrun.data.torch_workers import start_loader
from csrun.errors import UserError


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.ones(1 << 17) for _ in range(16))  # four of them fill 2 MiB


def read(data, **options):
    source = BatchSource(DataLoader(data, 4, num_workers=2, **options), 0, repeat=False)
    try:
        return sum(len(batch) for _, batch in source.read(Position()))
    except UserError as error:
        return str(error)


def test_a_small_dev_shm_is_not_needed_or_its_setting_is_named_and_a_failed_job_exits(tmp_path):
    from tests.launch.back_ends import BUBBLEWRAP, Launcher  # the job cannot import it

    launcher = Launcher(BUBBLEWRAP, tmp_path)
    launcher.configure(container={"shm_size": "1m"})
    result = launcher.run("python", shutil.copy(__file__, launcher.cwd), timeout=120)
    indexed, *streamed = result.stdout.splitlines()
    assert indexed == "16"
    assert ["Raise container.shm_size" in line for line in streamed] == [True, True]
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr


def test_only_the_parents_sigterm_ends_a_worker():
    before = set(multiprocessing.active_children())
    batches = start_loader(DataLoader(Stream(), num_workers=1, collate_fn=torch.stack))
    [worker] = set(multiprocessing.active_children()) - before
    subprocess.run(["sh", "-c", f"kill {worker.pid}"], check=True)
    assert len(list(itertools.islice(batches, 8))) == 8
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


if __name__ == "__main__":
    print(read(list(Stream())), read(Stream()), read(Stream(), collate_fn=torch.stack), sep="\n")
    read(Stream(), collate_fn=lambda _: 1 / 0)  # the traceback keeps the workers until Python exits
