"""Jobs that end badly: each leaves one message, a true exit code and nothing else."""

import json
import os
import signal
from pathlib import Path

import pytest

from csrun.checkpoint import load
from csrun.results.model_dir import ModelDir
from tests.launch.back_ends import BUBBLEWRAP, descendants, eventually, is_alive

TRAIN = "csrun_wse --admin-defaults=site.yaml python-pt run.py --params params.yaml"


def shared_files_of(processes):
    mapped = {region.path for process in processes for region in process.memory_maps()}
    return [Path(path) for path in mapped if path.startswith("/dev/shm/")]


@pytest.mark.parametrize(
    ("victim", "runtime", "status", "message"),
    [
        ("Ctrl-C", "auto", 130, "Interrupted."),
        ("stage 1", "host", 1, "Stage 1"),
        ("input worker 0", "auto", 1, "Input worker 0"),
        ("coordinator", "host", 128 + signal.SIGKILL, ""),
        ("launcher", "auto", -signal.SIGKILL, ""),
    ],
)
def test_a_death_ends_the_whole_job(folder, victim, runtime, status, message):
    # Under `host` no container cleans up after the job, and its /dev/shm is ours.
    (folder.path / "site.yaml").write_text(f"container: {{runtime: {runtime}}}")
    folder.configure(runconfig={"max_steps": 10**9, "checkpoint_steps": 10, "max_checkpoints": 2})
    with folder.training(TRAIN) as job:
        processes = descendants(job)
        named = {process.name(): process for process in processes}
        assert {"stage 0", "stage 1", "input worker 0"} <= named.keys()
        shared_files = shared_files_of(processes)
        if victim == "Ctrl-C":
            os.killpg(job.pid, signal.SIGINT)
        else:
            (named | {"coordinator": named["stage 0"].parent(), "launcher": job})[victim].kill()
        _, errors = job.communicate(timeout=60)

    assert job.returncode == status
    assert message in errors
    assert "Traceback" not in errors
    assert eventually(lambda: not any(map(is_alive, processes)))
    assert [path for path in shared_files if path.exists()] == []
    [record] = json.loads(folder.output("csctl get jobs -a -o json --admin-defaults=site.yaml"))["jobs"]
    assert record["phase"] == ("CANCELLED" if victim == "Ctrl-C" else "FAILED")
    assert load(ModelDir(folder.path / "model_dir").checkpoints()[-1])["global_step"] >= 10


def only_message(result, status):
    assert result.returncode == status
    [message] = [line for line in result.stderr.splitlines() if "Nothing is isolated" not in line]
    return message


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("csrun_wse --mount-dir5 data true", 2, ["--mount-dir5", "--mount-dirs"]),
        ("csrun_wse --admin-defaults=site.yaml --mount-dirs dtaa true", 2, ["dtaa"]),
        ("csrun_wse --admin-defaults=stie.yaml true", 2, ["stie.yaml"]),
        (f"{TRAIN} --max_stpes 5", 1, ["--max_stpes", "--max_steps"]),
        (f"{TRAIN} --checkpoint_path checkpiont.mdl", 1, ["checkpiont.mdl"]),
    ],
)
def test_a_typo_on_the_command_line_gets_one_message(folder, line, status, words):
    message = only_message(folder.run(line), status)
    assert [word for word in words if word not in message] == []
    assert not (folder.path / "model_dir").exists()


def test_a_typo_in_a_key_gets_one_message(folder):
    folder.configure(model={"dropuot": 0.1})
    message = only_message(folder.run(TRAIN), 1)
    assert "dropuot" in message
    assert "dropout" in message


@pytest.mark.parametrize("key", ["model_dir", "compile_dir"])
def test_results_that_would_vanish_with_the_container_are_refused(folder, tmp_path, key):
    BUBBLEWRAP.require()
    message = only_message(folder.run(f"{TRAIN} --{key} {tmp_path}/results"), 1)
    assert key in message
    assert f"--mount-dirs {tmp_path}/results" in message
    assert not (folder.path / "model_dir").exists()
