"""A user's copy of the fc_mnist folder, and the installed commands run in it."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml

from modelzoo.fc_mnist.pytorch import idx

ROOT = Path(__file__).parents[2]


class ModelFolder:
    """Its params.yaml trains a small model on two stages, without generated code, which is slow to build."""

    def __init__(self, path, programs=Path(sys.executable).parent):
        self.path = path
        unwanted = shutil.ignore_patterns("__pycache__", "data", "model_dir")
        shutil.copytree(ROOT / "modelzoo/fc_mnist/pytorch", path, ignore=unwanted)
        write_bars(path / "data")
        (path / "site.yaml").write_text("version: 1\n")
        self.environment = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(path), "LANG": "C.UTF-8"}
        self.params = yaml.safe_load((path / "configs/params.yaml").read_text())
        self.configure(
            model={"hidden_sizes": [32, 32]},
            runconfig={"max_steps": 60, "log_steps": 20, "num_stages": 2, "codegen": False},
        )

    def configure(self, **sections):
        for name, keys in sections.items():
            self.params[name] |= keys
        (self.path / "params.yaml").write_text(yaml.safe_dump(self.params))

    def run(self, line, input=""):
        return subprocess.run(
            shlex.split(line),
            cwd=self.path,
            env=self.environment,
            input=input,
            capture_output=True,
            text=True,
        )

    def output(self, line, input=""):
        result = self.run(line, input)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    @contextlib.contextmanager
    def training(self, line):
        """Yield the launcher, which leads a process group as under a shell, once a step is logged."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            shlex.split(line), cwd=self.path, env=self.environment, process_group=0, text=True, **pipes
        ) as job:
            try:
                assert any("| Train" in logged for logged in job.stdout), job.stderr.read()
                yield job
            finally:
                job.kill()

    def performance(self, model_dir="model_dir"):
        return json.loads((self.path / model_dir / "performance.json").read_text())


def write_bars(folder):
    """Noisy images whose label is the row of a bright bar: a few steps learn them."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for split, count in (("train", 1024), ("t10k", 250)):
        labels = random.integers(10, size=count)
        images = random.integers(64, size=(count, 28, 28))
        images[np.arange(count), 2 * labels] = 255
        for name, values in zip(idx.file_names(split), (images, labels), strict=True):
            (folder / name).write_bytes(idx.encode(values))


def accuracy_in(output):
    return float(re.search(r"Metric: accuracy = (\S+)", output)[1])


def losses_in(output):
    return [float(loss) for loss in re.findall(r"\| Train .* Loss=([^,]+),", output)]
