"""What a scheduler needs of a container runtime."""

from collections.abc import Sequence
from typing import Protocol

from csrun.launch.job import Invocation, Job


class Container(Protocol):
    """Holds all that it must know of the host from the start, so that its methods are pure."""

    @property
    def name(self) -> str: ...

    def notices(self, job: Job) -> list[str]:
        """Say what the job asks for and will not get, or raise UserError if it must not run without."""

    def request(self, job: Job, python_args: Sequence[str]) -> Invocation:
        """Return what runs the container's Python with these arguments, in the job's surroundings."""
