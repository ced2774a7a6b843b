"""What the launchers need of a scheduler."""

from typing import Protocol

from csrun.launch.containers.interface import Container
from csrun.launch.job import Allocation, Job, Request


class Scheduler(Protocol):
    """Only `run` has effects, so a dry run shows exactly what a real one does."""

    @property
    def name(self) -> str: ...

    def cores_for(self, allocation: Allocation) -> int | None:
        """The cores that this allocation gets on a node; None means all that its process finds."""

    def notices(self, job: Job) -> list[str]:
        """Say what the job asks for and will not get, or raise UserError if it must not run without."""

    def request(self, job: Job, container: Container) -> Request: ...

    def run(self, job: Job, request: Request) -> int:
        """Run the job to its end, passing on input, output and signals, and return its exit status."""
