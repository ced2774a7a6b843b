"""A model_dir as a cluster has it: without locks, and read while it is written."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from csrun.checkpoint import saving
from tests.trainer import toy
from tests.trainer.toy import run_toy, saved, saved_steps, scalars

# Below Python, so that HDF5's own calls fail too.
NO_LOCKS = """
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

int flock(int file, int operation) { return errno = ENOLCK, -1; }
int fcntl(int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    if (command == F_SETLK || command == F_SETLKW) return errno = ENOLCK, -1;
    return syscall(SYS_fcntl, file, command, va_arg(rest, void *));
}
int fcntl64(int, int, ...) __attribute__((alias("fcntl")));
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_run_compiles_resumes_and_saves_without_locks(tmp_path):
    library, params = tmp_path / "no_locks.so", tmp_path / "params.yaml"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=NO_LOCKS, text=True, check=True
    )
    environment = os.environ | {"LD_PRELOAD": str(library)}
    assert (
        b"No locks" in subprocess.run(["flock", library, "true"], env=environment, capture_output=True).stderr
    )

    run_toy(tmp_path, max_steps=2)
    pipeline = {"target_device": "CSX", "codegen": False, "num_stages": 2, "checkpoint_steps": 2}
    params.write_text(yaml.safe_dump(toy.make_params(tmp_path, **pipeline)))
    printed = subprocess.check_output(
        [sys.executable, toy.__file__, "-p", params], env=environment, text=True
    )
    assert "Loading weights" in printed and "Device=CSX" in printed
    assert [saved(tmp_path, step)["global_step"] for step in saved_steps(tmp_path)] == [2, 4, 6]


def test_eval_all_in_the_middle_of_a_save_reads_only_whole_checkpoints(tmp_path, monkeypatch):
    write, evaluated = saving.write_hdf5, []

    def evaluate_all(file):
        if not evaluated and saved_steps(tmp_path):
            assert os.fstat(file.fileno()).st_size
            run_toy(tmp_path, mode="eval_all")
            evaluated.extend(scalars(tmp_path / "eval")["loss"])

    monkeypatch.setattr(
        saving, "write_hdf5", lambda state, file, **_: write(state, file, lambda: evaluate_all(file))
    )
    run_toy(tmp_path, checkpoint_steps=3)
    assert evaluated == [3]
    assert saved(tmp_path, 6)["global_step"] == 6
