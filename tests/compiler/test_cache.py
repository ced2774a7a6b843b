import os
import shutil
import signal
from dataclasses import replace

import pytest

from csrun.compiler import cache
from csrun.compiler.planning.planner import Planner
from csrun.data.batch_layout import take_apart
from csrun.plan.wiring import Wiring, program_folder
from tests.compiler.test_compilation import compile_model
from tests.models import rows


def build(folder, text):
    with cache.building(folder) as draft:
        (draft / "plan.json").write_text(text)


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.suffix in (".py", ".json"))
    return {path.relative_to(folder): path.read_bytes() for path in files}


def become_a_folder(path):
    path.unlink()
    (path / "inside").mkdir(parents=True)


def become_a_file(path):
    shutil.rmtree(path)
    path.touch()


def test_of_two_builds_the_first_to_end_stays(tmp_path):
    with cache.building(tmp_path / "cs_1") as draft:
        (draft / "plan.json").write_text("slow")
        build(tmp_path / "cs_1", "quick")
    assert (tmp_path / "cs_1/plan.json").read_text() == "quick"
    assert list(tmp_path.iterdir()) == [tmp_path / "cs_1"]


def test_a_slow_repair_takes_nothing_from_a_job_that_has_repaired_it(tmp_path):
    build(folder := tmp_path / "cs_1", "first")
    (folder / "plan.json").write_text("damaged")
    assert not cache.is_intact(folder)
    with cache.building(folder) as draft:
        (draft / "plan.json").write_text("slow")
        build(folder, "quick")
    assert cache.is_intact(folder) and (folder / "plan.json").read_text() == "quick"


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("**/*.json", lambda path: path.write_text("[" * 10**5)),
        ("**/*.json", become_a_folder),
        ("**/*.py", lambda path: path.write_bytes(b"")),
        ("**/*.py", os.unlink),
        ("**/checksums.json", lambda path: path.with_name("kernels.so").write_text("stray")),
        ("programs/*", become_a_file),
        ("programs", become_a_file),
    ],
)
def test_any_damage_to_any_file_is_mended(tmp_path, pattern, damage):
    first = compile_model(tmp_path, num_stages=1)
    sound = files_in(first.folder)
    paths = list(first.folder.glob(pattern))
    assert sound and paths
    for path in paths:
        damage(path)
        assert compile_model(tmp_path, num_stages=1, resumed_plan=first.plan_record).folder == first.folder
        assert files_in(first.folder) == sound
        [programs] = first.folder.glob("programs/*")
        assert cache.is_intact(first.folder) and cache.is_intact(programs)


def test_a_job_keeps_its_own_programs_when_a_repair_chooses_another_plan(tmp_path, monkeypatch):
    running = compile_model(tmp_path, num_stages=2, micro_batch_size=4)
    (running.folder / "plan.json").write_text("{")
    monkeypatch.setattr(Planner, "choose", lambda *_: replace(running.plan, num_micro_batches=1))
    repairing = compile_model(tmp_path, num_stages=2, micro_batch_size=4)
    assert repairing.folder == running.folder

    longer = take_apart(rows(16)[0])[0]
    for job, is_split in ((repairing, False), (running, True)):
        for key in (job.program_key, job.specialise(longer).key):
            assert (Wiring.read(program_folder(job.folder, key)).num_micro_batches > 1) == is_split


def test_a_killed_compile_is_cleared_and_one_under_way_is_not(tmp_path):
    if not (child := os.fork()):
        with cache.building(tmp_path / "cs_1") as draft:
            (draft / "plan.json").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    [killed] = tmp_path.iterdir()
    elsewhere = shutil.copytree(killed, tmp_path / ".building-machine2-0")
    with cache.building(tmp_path / "cs_2") as draft:
        (draft / "plan.json").touch()
        compiled = compile_model(tmp_path)
        assert set(tmp_path.iterdir()) == {draft, elsewhere, compiled.folder}
