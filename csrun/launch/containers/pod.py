"""The container of a Kubernetes job. Run as a module inside the image, this is the pod's process 1.

The image may hold another release of csrun than the launcher, so keep the command line compatible.
"""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from csrun.errors import UserError
from csrun.launch.containers import image
from csrun.launch.containers.interface import is_image_file
from csrun.launch.job.spec import Invocation, Job
from csrun.launch.job.supervisor import job_init_args, signals_blocked, supervise
from csrun.launch.nodes.group import NodeGroup, run_in_group
from csrun.launch.nodes.rendezvous import Rendezvous
from csrun.launch.site.file import ContainerSettings

ADDRESS_VARIABLE = "CSRUN_POD_IP"
_RENDEZVOUS_FLAG = "--meeting="
_RENDEZVOUS_TIMEOUT_SEC = 600  # another pod may have to wait for a node, or to pull the image
_DRAIN_SEC = 0.5  # containerd 1.6 loses output that is still buffered when a container exits


@dataclass(frozen=True)
class Pod:
    """The container runtime under Kubernetes, where the cluster itself starts the image."""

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

    def request(self, job: Job, python_args: Sequence[str]) -> Invocation:
        if not job.network:
            raise UserError(
                "A pod cannot give up its network. Remove container.network, and use a NetworkPolicy."
            )
        return Invocation((image.PYTHON, *python_args), image.environment_of(job, image.binds_of(job)))


def supervisor_args(job: Job) -> list[str]:
    """Return the arguments with which Python runs `main` in the pod.

    The pod enforces the time limit itself, since Kubernetes' deadlines include queueing and the image pull.
    """
    args = ["-I", "-m", __name__]
    if job.nodes > 1:
        args.append(_RENDEZVOUS_FLAG + json.dumps(Rendezvous.of(job, _RENDEZVOUS_TIMEOUT_SEC).to_dict()))
    return [*args, str(job.time_limit_sec or 0), str(job.grace_sec), *job.command]


def main(*words: str) -> int:
    rendezvous = None
    if words[0].startswith(_RENDEZVOUS_FLAG):
        rendezvous = Rendezvous.from_dict(json.loads(words[0].removeprefix(_RENDEZVOUS_FLAG)))
        words = words[1:]
    time_limit_sec, grace_sec, command = int(words[0]), int(words[1]), words[2:]
    rank = int(os.environ.get("JOB_COMPLETION_INDEX", 0))
    request = Invocation((sys.executable, *job_init_args(command)), dict(os.environ))
    name = os.uname().nodename
    with signals_blocked():
        code = run_in_group(
            lambda: NodeGroup.join(rendezvous, rank, name, lambda: os.environ[ADDRESS_VARIABLE]),
            lambda group: supervise(request, time_limit_sec, grace_sec, group.variables, group.should_stop),
            grace_sec,
        )
        time.sleep(_DRAIN_SEC)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
