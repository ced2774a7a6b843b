"""No container: a clean environment, and everything that the user can see."""

from collections.abc import Sequence
from dataclasses import dataclass

from csrun.errors import UserError
from csrun.launch.job import Invocation, Job
from csrun.launch.python_environment import PythonEnvironment


@dataclass(frozen=True)
class Host:
    python: PythonEnvironment
    fallback_reason: str | None = None  # None when the site file chose this runtime
    name = "host"

    def notices(self, job: Job) -> list[str]:
        reason = self.fallback_reason or "container.runtime is host"
        if not job.network:
            raise UserError(f"container.network is false, which needs a container, but {reason}.")
        if any(mount.read_only for mount in job.mounts):
            return [f"Nothing is isolated and read-only mounts can be written, because {reason}."]
        return [f"Nothing is isolated, because {reason}."] if self.fallback_reason else []

    def request(self, job: Job, python_args: Sequence[str]) -> Invocation:
        return Invocation(
            (str(self.python.executable), *python_args), self.python.environment_for(job.environment)
        )
