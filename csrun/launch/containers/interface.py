"""The interface of a container runtime, and the choice of a runtime for a site."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from csrun.errors import UserError
from csrun.launch.containers.bubblewrap import Bubblewrap, BubblewrapUnavailable
from csrun.launch.containers.host import Host, host_python
from csrun.launch.job.spec import Invocation, Job
from csrun.launch.site.file import ContainerSettings

_IMAGELESS = ("bubblewrap", "host")


class Container(Protocol):
    """A container runtime. It inspects the host when it is created, so its methods have no side effects."""

    @property
    def name(self) -> str: ...

    def request(self, job: Job, python_args: Sequence[str]) -> Invocation:
        """Return the invocation that runs Python with these arguments inside the job's container.

        Raise UserError if this runtime cannot run the job.
        """


def choose_container(settings: ContainerSettings) -> Container:
    """Return the runtime that the site file names or, for `auto`, the best one that works on this host."""
    runtime, image = settings.runtime, settings.image
    if image and runtime in _IMAGELESS:
        raise UserError(
            f"container.runtime is {runtime}, which takes no container.image. Remove one of them."
        )
    if image:
        return _with_image(runtime, image)
    if runtime not in ("auto", *_IMAGELESS):
        raise UserError(f"container.runtime is {runtime}, so set container.image. containers/ builds one.")
    python = host_python()
    if runtime == "host":
        return Host(python)
    try:
        return Bubblewrap.on_this_host(python)
    except BubblewrapUnavailable as reason:
        if runtime == "auto":
            return Host(python, fallback_reason=str(reason))
        raise UserError(
            f"container.runtime is bubblewrap, but {reason}. Mend that, or set it to host to run unisolated."
        ) from None


def is_image_file(image: str) -> bool:
    return Path(image).is_absolute() or image.lower().endswith(".sif")


def _with_image(runtime: str, image: str) -> Container:
    from csrun.launch.containers.apptainer import Apptainer
    from csrun.launch.containers.docker import Docker

    if runtime in ("apptainer", "singularity"):
        return Apptainer.on_this_host([runtime], image)
    if not is_image_file(image):
        return Docker.on_this_host("docker" if runtime == "auto" else runtime, image, host_python())
    if runtime == "auto":
        return Apptainer.on_this_host(["apptainer", "singularity"], image)
    raise UserError(f"container.image is the path {image}, but {runtime} takes a name, such as csrun:latest.")
