"""The container of a Kubernetes job. Run as a module in the image, it is the pod's process 1."""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from csrun.errors import UserError
from csrun.launch import job_init
from csrun.launch.containers import image
from csrun.launch.containers.interface import is_image_file
from csrun.launch.job.spec import Invocation, Job
from csrun.launch.job.supervisor import signals_blocked, supervise
from csrun.launch.nodes.group import NodeGroup, run_in_group
from csrun.launch.nodes.rendezvous import Rendezvous
from csrun.launch.site.file import ContainerSettings

ADDRESS_VARIABLE = "CSRUN_POD_IP"
_MEETING_FLAG = "--meeting="
_TIMEOUT_SEC = 600  # another pod may have to wait for a node, or to pull the image
_DRAIN_SEC = 0.5  # containerd 1.6 drops the output that is still on its way when a container ends


@dataclass(frozen=True)
class Pod:
    settings: ContainerSettings
    name = "pod"

    def __post_init__(self) -> None:
        if not self.settings.image or is_image_file(self.settings.image):
            raise UserError(
                "Kubernetes needs container.image to name an image that its nodes have or can pull. "
                "containers/Dockerfile builds one."
            )
        if self.settings.runtime not in ("auto", "docker", "podman"):
            raise UserError(
                f"Kubernetes cannot use container.runtime {self.settings.runtime}. Remove the key."
            )

    def notices(self, job: Job) -> list[str]:
        if not job.network:
            raise UserError(
                "A pod cannot give up its network. Remove container.network, and use a NetworkPolicy."
            )
        return []

    def request(self, job: Job, python_args: Sequence[str]) -> Invocation:
        return Invocation((image.PYTHON, *python_args), image.environment_of(job, image.binds_of(job)))


def supervised_args(job: Job) -> list[str]:
    """Kubernetes' own deadlines count the wait and the pull, so the pod keeps the time limit itself."""
    meeting = [_MEETING_FLAG + json.dumps(vars(Rendezvous.of(job, _TIMEOUT_SEC)))] if job.nodes > 1 else []
    return ["-I", "-m", __name__, *meeting, str(job.time_limit_sec or 0), str(job.grace_sec), *job.command]


def main(*words: str) -> int:
    meeting = None
    if words[0].startswith(_MEETING_FLAG):
        meeting, words = Rendezvous(**json.loads(words[0].removeprefix(_MEETING_FLAG))), words[1:]
    time_limit_sec, grace_sec, command = int(words[0]), int(words[1]), words[2:]
    rank = int(os.environ.get("JOB_COMPLETION_INDEX", 0))
    request = Invocation((sys.executable, "-I", "-S", job_init.__file__, *command), dict(os.environ))
    with signals_blocked():
        code = run_in_group(
            lambda: NodeGroup.join(meeting, rank, os.uname().nodename, lambda: os.environ[ADDRESS_VARIABLE]),
            lambda crew: supervise(request, time_limit_sec, grace_sec, crew.variables, crew.should_stop),
            grace_sec,
        )
        time.sleep(_DRAIN_SEC)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
