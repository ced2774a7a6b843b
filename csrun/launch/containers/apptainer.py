"""The Apptainer (or Singularity) runtime. The image is a .sif file or a folder."""

import csv
import io
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from csrun.errors import UserError
from csrun.launch import job_init
from csrun.launch.containers import image
from csrun.launch.containers.host import SYSTEM_PATH
from csrun.launch.job.spec import Invocation, Job

# These are --containall without --cleanenv: the environment is already clean, and --cleanenv would drop the
# variable for the control socket. --no-init leaves the role of init process to job_init.py.
# Without --no-eval, Apptainer would pass arguments and variables through a shell.
_ISOLATION = ("--contain", "--ipc", "--pid", "--no-init", "--no-eval")


@dataclass(frozen=True)
class Apptainer:
    program: Path
    image: str
    is_root: bool

    @classmethod
    def on_this_host(cls, programs: Sequence[str], image_path: str) -> Self:
        program = next(filter(None, map(shutil.which, programs)), None)
        if not program:
            raise UserError(
                f"The image {image_path} needs {' or '.join(programs)}, which is not on your PATH. "
                "Install it, or load its module."
            )
        if not os.access(image_path, os.R_OK):
            raise UserError(
                f"container.image is {image_path}, which is not a file or folder that you can read, and "
                "csrun never pulls one. Correct it, or build it from containers/csrun.def."
            )
        return cls(Path(program).absolute(), image_path, os.getuid() == 0)

    @property
    def name(self) -> str:
        return self.program.name

    def request(self, job: Job, python_args: Sequence[str]) -> Invocation:
        binds = image.binds_of(job)
        # /tmp is in Apptainer's session folder, which most sites limit to 64 MB.
        inside = {"TMPDIR": "/dev/shm", **image.environment_of(job, binds)}
        del inside["HOME"]  # set with --home
        for word in python_args:
            image.require_utf8(word, "Pass it to the job in a file.")
        argv = [str(self.program), "--silent", "exec", *_ISOLATION, *_home_options(job, binds)]
        if self.is_root:
            argv.append("--no-privs")
        if not job.network:
            argv += ["--net", "--network", "none"]
        if job.allocation.gpus:
            argv.append("--nv")
        for bind in (*binds, image.script_bind(job_init.__file__)):
            argv += ["--mount", _mount_option(bind)]
        argv += ["--pwd", str(job.working_dir), self.image, image.PYTHON]

        prefix = "APPTAINERENV_" if self.program.resolve().name == "apptainer" else "SINGULARITYENV_"
        environment = {prefix + name: value for name, value in inside.items()}
        environment["PATH"] = ":".join([str(self.program.parent), *SYSTEM_PATH])
        return Invocation((*argv, *image.with_job_init_inside(python_args)), environment)


def _home_options(job: Job, binds: Sequence[image.Bind]) -> list[str]:
    home = image.home_of(job)
    if set(str(home)) & set(":,"):
        raise UserError(
            f"Apptainer cannot take {home} as the home folder. Set HOME to a name without : or ,."
        )
    scratch = ["--scratch", str(home)] if home in image.scratch_folders(job, binds) else []
    return ["--no-home", "--home", str(home), *scratch]


def _mount_option(bind: image.Bind) -> str:
    """Return the value of --mount, a line of CSV. Unlike --bind, it allows commas and colons in paths."""
    if set(str(bind.target) + str(bind.source)) & set("\r\n"):
        raise UserError(f"Apptainer cannot mount {str(bind.target)!r}. Take the line break out of its name.")
    fields = ["type=bind", f"source={bind.source}", f"destination={bind.target}"]
    if bind.read_only:
        fields.append("ro")
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()
