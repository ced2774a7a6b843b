"""A model folder, the jobs that `csrun_wse` runs in it, and what must hold after any of them."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import yaml

from csrun.checkpoint import load
from csrun.results.model_dir import ModelDir
from tests.launch.back_ends import is_alive

OUTLIVING_SECONDS = 10
LONGEST_JOB_SECONDS = 240
SETUPS = {
    "pipeline": {"execution_strategy": "pipeline", "num_stages": 3},
    "two systems": {"execution_strategy": "pipeline", "num_stages": 2, "num_csx": 2},
    "weight streaming": {"execution_strategy": "weight_streaming"},
    "generated code": {"execution_strategy": "pipeline", "num_stages": 2, "codegen": True},
}
CHECKPOINT_STEPS = 10


class Folder:
    def __init__(self, path, setup="pipeline", runtime="auto", **runconfig):
        self.path, self.model_dir = path, path / "model_dir"
        self.entry = []  # a command that leads into a mount namespace
        path.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("run.py"), path)
        # Jobs share the cores, so none of their threads may spin.
        container = {"runtime": runtime, "env": {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}}
        (path / "site.yaml").write_text(yaml.safe_dump({"container": container}))
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(path),
            "LANG": "C.UTF-8",
            "CEREBRAS_WAFER_SCALE_CLUSTER_DEFAULTS": str(path / "site.yaml"),
            "CSRUN_STATE_DIR": str(path / "records"),
        }
        data = {"size": 200, "batch_size": 16, "num_workers": 2, "seconds_per_batch": 0.03}
        self.params = {
            "model": {"width": 32},
            "train_input": {**data, "shuffle": True, "micro_batch_size": 8, "gate": "hold"},
            "eval_input": {**data, "shuffle": False, "size": 32, "gate": "hold evaluation"},
            "optimizer": {"optimizer_type": "Adam", "learning_rate": 0.01},
            "runconfig": {"seed": 1, "log_steps": 1, "checkpoint_steps": CHECKPOINT_STEPS, "codegen": False},
        }
        self.configure(**SETUPS[setup] | runconfig)

    def configure(self, **runconfig):
        self.params["runconfig"] |= runconfig
        (self.path / "params.yaml").write_text(yaml.safe_dump(self.params))

    def start(self, *flags):
        return Job(self, [*self.entry, "csrun_wse", "python-pt", "run.py", "--params", "params.yaml", *flags])

    def run(self, *flags):
        with self.start(*flags) as job:
            return job.finish()

    def jobs(self):
        """As csctl shows them, oldest first."""
        command = [*self.entry, "csctl", "get", "jobs", "-a", "-o", "json"]
        return json.loads(subprocess.check_output(command, cwd=self.path, env=self.environment))["jobs"]

    def checkpoints(self):
        return ModelDir(self.model_dir).checkpoints()

    def copy_compiles(self, other):
        """So that both have one plan: timings choose its kernels, and those decide the last bits."""
        for compiled in other.model_dir.glob("cs_*"):
            shutil.copytree(compiled, self.model_dir / compiled.name)

    def contents(self):
        return {path.name: _content_of(path, path.read_bytes()) for path in self.checkpoints()}

    def drafts(self, kinds=("saving", "building", "writing")):
        patterns = [f"{place}/.{kind}-*" for kind in kinds for place in (".", "*", "cs_*/programs")]
        with contextlib.suppress(FileNotFoundError):  # a folder was renamed meanwhile
            return {path for pattern in patterns for path in self.model_dir.glob(pattern)}
        return set()

    def strays(self):
        """Processes that still work here. They are only looked at."""
        here = (each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(self.path))
        return list(filter(is_alive, here))


class Job:
    def __init__(self, folder, command):
        self.folder, self.output, self.status = folder, "", None
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.launcher = psutil.Popen(
            command, cwd=folder.path, env=folder.environment, process_group=0, bufsize=0, **streams
        )
        os.set_blocking(self.launcher.stdout.fileno(), False)
        self._seen, self._segments, self._read_up_to = {self.launcher}, set(), 0
        self._deadline = time.monotonic() + LONGEST_JOB_SECONDS

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.processes(), *self._seen]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.launcher.wait()
        self.launcher.stdout.close()

    def processes(self):
        """The launcher's descendants: the only processes that a fault may strike."""
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            found = self.launcher.children(recursive=True)
        self._seen.update(found)
        return found

    def find(self, role):
        """The living processes in this role: launcher, coordinator, stage or input worker."""
        if role == "launcher":
            return [self.launcher]
        found = {}
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                is_coordinator = role == "coordinator" and "run.py" in process.cmdline()[:3]
                if is_alive(process) and (is_coordinator or process.name().startswith(role)):
                    found[process] = len(process.parents()) if is_coordinator else process.name()
        return sorted(found, key=found.get)[: 1 if role == "coordinator" else None]

    def note_segments(self):
        for process in self.processes():
            with contextlib.suppress(OSError):
                self._segments.update(
                    re.findall(r"/dev/shm/\S+", Path(f"/proc/{process.pid}/maps").read_text())
                )

    def wait_until(self, condition, interval=0.005):
        """Return the condition's value, which is false if the job ends first."""
        while True:
            has_ended = self.launcher.poll() is not None
            self.output += (self.launcher.stdout.read() or b"").decode(errors="replace")
            if (value := condition()) or has_ended:
                return value
            assert time.monotonic() < self._deadline, f"The job hangs.\n{self.output[-3000:]}"
            time.sleep(interval)

    def prints(self, pattern, interval=0.005):
        """Wait for text after that which was last waited for."""
        match = self.wait_until(lambda: re.compile(pattern).search(self.output, self._read_up_to), interval)
        self._read_up_to = match.end() if match else len(self.output)
        return match

    def finish(self):
        self.wait_until(lambda: False, interval=0.05)
        self.status = self.launcher.returncode
        return self

    def assert_nothing_outlives(self):
        """Return how long its last process outlived the launcher."""
        start = time.monotonic()
        while left := [*filter(is_alive, self._seen), *self.folder.strays()]:
            assert time.monotonic() - start < OUTLIVING_SECONDS, f"These outlive the job: {left}"
            time.sleep(0.02)
        assert not [name for name in self._segments if Path(name).exists()], self._segments
        return time.monotonic() - start

    def assert_succeeded(self):
        assert self.status == 0 and "Traceback" not in self.output, self.output[-3000:]
        return self

    def message(self):
        """The one error with which it ended."""
        _, *errors = re.split(r"^error: ", self.output, flags=re.MULTILINE)
        assert (self.status, len(errors)) == (1, 1) and "Traceback" not in self.output, self.output[-3000:]
        return errors[0]

    def warnings(self):
        return re.findall(r"WARNING: +(.*)", self.output)

    def saved(self):
        return [Path(path).name for path in re.findall(r"Saved checkpoint (.*)\n", self.output)]


@functools.cache
def _content_of(path, _bytes):
    """A digest of every bit of the weights, the optimizer's state, the step and the place in the data."""
    state, hasher = load(path), hashlib.sha256()
    moments = {
        (index, key): value
        for index, entry in state["optimizer"]["state"].items()
        for key, value in entry.items()
    }
    for name, tensor in [*sorted(state["model"].items()), *sorted(moments.items())]:
        hasher.update(repr(name).encode() + torch.as_tensor(tensor).numpy().tobytes())
    hasher.update(repr([state[key] for key in ("global_step", "dataloader", "lr_scheduler")]).encode())
    return hasher.hexdigest()
