"""Every fault but the kills, through `csrun_wse`. `make chaos` runs these; the suite has quicker twins."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest

from tests.chaos.disks import small_disk
from tests.chaos.jobs import Folder
from tests.trainer.toy import scalars

STEPS = 60
FULL = "No space left on device"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("unbroken") / "job", max_steps=STEPS)
    folder.run().assert_succeeded()
    return folder


@pytest.fixture
def folder(tmp_path, unbroken):
    folder = Folder(tmp_path / "job", max_steps=STEPS)
    folder.copy_compiles(unbroken)
    return folder


@contextlib.contextmanager
def held_job(folder, *flags):
    """It has saved and has loaded the programs of both shapes, and its loader waits until the block ends."""
    with folder.start(*flags) as job:
        assert job.prints("Step=13,") and job.prints("Saved checkpoint"), job.output
        (folder.path / "hold").touch()
        yield job
        (folder.path / "hold").unlink()
        job.finish()


def test_a_second_trainer_is_refused_and_an_evaluation_is_not(folder, unbroken):
    with held_job(folder) as first:
        message = folder.run().message()
        folder.run("--mode", "eval").assert_succeeded()
    first.assert_succeeded()
    jobs = folder.jobs()
    assert jobs[0]["name"] in message
    assert [job["phase"] for job in jobs] == ["SUCCEEDED", "FAILED", "SUCCEEDED"]
    assert folder.contents() == unbroken.contents()


def test_two_jobs_share_a_compile_dir_and_repair_it_beside_a_third(folder, unbroken):
    def start(name):
        return folder.start("--compile_dir", "cache", "--model_dir", name)

    with start("a") as a, start("b") as b:
        jobs = [a.finish(), b.finish()]
    with held_job(folder, "--compile_dir", "cache", "--model_dir", "c") as c:
        for path in (folder.path / "cache").rglob("*.json"):
            path.write_text("{")
        folder.params["train_input"]["gate"] = "open"
        folder.configure()
        with start("d") as d, start("e") as e:
            jobs += [c, d.finish(), e.finish()]
    assert "is damaged" in d.output + e.output
    for name, job in zip("abcde", jobs, strict=True):
        job.assert_succeeded()
        folder.model_dir = folder.path / name
        assert folder.contents() == unbroken.contents()
    assert len(list((folder.path / "cache").iterdir())) == 1


def test_a_cache_with_every_file_damaged(folder, unbroken):
    shutil.copytree(unbroken.model_dir, folder.model_dir, symlinks=True, dirs_exist_ok=True)
    for path in folder.checkpoints()[2:]:
        path.unlink()
    for path in folder.model_dir.glob("cs_*/**/*.*"):
        path.write_bytes(random.Random(0).randbytes(path.stat().st_size))
    assert "is damaged" in folder.run().assert_succeeded().warnings()[0]
    assert folder.contents() == unbroken.contents()


def test_a_damaged_newest_checkpoint(folder, unbroken):
    shutil.copytree(unbroken.model_dir, folder.model_dir, symlinks=True, dirs_exist_ok=True)
    *_, earlier, newest = folder.checkpoints()
    os.truncate(newest, size := newest.stat().st_size // 2)
    message = folder.run("--mode", "eval").message()
    assert newest.name in message and earlier.name in message

    [warning] = folder.run().assert_succeeded().warnings()
    assert newest.name in warning
    assert newest.stat().st_size == size
    folder.checkpoints()[-1].replace(newest)
    assert folder.contents() == unbroken.contents()


def test_a_stopped_stage_is_named_with_its_stack(folder):
    folder.configure(stall_timeout_sec=3)
    with folder.start() as job:
        job.prints("Saved checkpoint")
        job.find("stage 1")[0].suspend()
        message = job.finish().message()
        job.assert_nothing_outlives()
    assert "Stage 1" in message and "stopped" in message and 'File "' in message
    assert folder.contents()


def test_a_stopped_stage_is_replaced(folder, unbroken):
    folder.configure(stall_timeout_sec=3, max_restarts=1)
    with folder.start() as job:
        job.prints("Saved checkpoint")
        job.find("stage 2")[0].suspend()
        job.finish().assert_succeeded().assert_nothing_outlives()
    assert "Stage 2" in job.output
    assert folder.contents() == unbroken.contents()


def test_a_sleeping_dataset_is_named_with_its_line(folder):
    folder.configure(stall_timeout_sec=3)
    with held_job(folder) as job:
        message = job.finish().message()
        job.assert_nothing_outlives()
    assert "Input worker" in message and "wait_at_the_gate" in message


def test_the_disk_fills_under_the_log_the_events_and_a_save(folder, unbroken):
    folder.configure(checkpoint_steps=150, max_steps=300)
    with small_disk(folder, folder.model_dir) as disk:
        with held_job(folder) as job:
            disk.fill()
        message, before = job.message(), folder.contents()
        assert FULL in message and "checkpoint_300.mdl" in message
        for name in ("run.log", "events.out"):
            assert sum(name in line and FULL in line for line in job.warnings()) == 1
        assert list(before) == ["checkpoint_150.mdl"] and not folder.drafts()
        assert FULL in folder.run().message()

        disk.free()
        folder.run().assert_succeeded()
        assert before.items() < folder.contents().items()
        assert set(scalars(folder.model_dir / "train")["loss"]) == set(range(1, 301))


@pytest.mark.parametrize(("codegen", "room"), [(False, 0), (False, 20_000), (False, 70_000), (True, 16_000)])
def test_the_disk_fills_under_a_compile(folder, codegen, room):
    folder.configure(codegen=codegen)
    with small_disk(folder, folder.path / "cache") as disk:
        disk.fill(leaving=room)
        message = folder.run("--compile_dir", "cache").message()
        assert FULL in message and "--compile_dir" in message
        assert not list(disk.path.glob(".building-*"))


def test_the_disk_fills_under_the_job_record(folder, unbroken):
    with small_disk(folder, folder.path / "records") as disk:
        with held_job(folder) as job:
            disk.fill()
        job.assert_succeeded()
        disk.fill()
        unrecorded = folder.run("--mode", "eval").assert_succeeded()
        assert FULL in unrecorded.output
        assert [job["phase"] for job in folder.jobs()] == ["SUCCEEDED"]
    assert folder.contents() == unbroken.contents()


@pytest.mark.parametrize("room", [0, 30_000])
def test_the_disk_fills_under_the_weight_store(tmp_path, room):
    folder = Folder(tmp_path / "job", "weight streaming", max_steps=STEPS, store_dir="store")
    with small_disk(folder, folder.path / "store") as disk:
        disk.fill(leaving=room)
        message = folder.run().message()
    assert FULL in message and "store_dir" in message


def test_the_disk_fills_under_standard_output(folder, unbroken):
    folder.entry = ["sh", "-c", '"$@" > /dev/full', "sh"]
    folder.run().assert_succeeded()
    assert folder.contents() == unbroken.contents()


@pytest.mark.parametrize("setup", ["two systems", "weight streaming"])
def test_a_full_dev_shm_does_not_matter(tmp_path, setup):
    folder = Folder(tmp_path / "job", setup, runtime="host", max_steps=STEPS)
    with small_disk(folder, Path("/dev/shm"), size="4k") as disk:
        disk.fill()
        folder.run().assert_succeeded()
