"""Pick the runtime that the site file names, or the best one that works here."""

from csrun.errors import UserError
from csrun.launch.containers.bubblewrap import Bubblewrap, BubblewrapUnavailable
from csrun.launch.containers.host import Host
from csrun.launch.containers.interface import Container
from csrun.launch.python_environment import own_python
from csrun.launch.site_file import ContainerSettings


def choose_container(settings: ContainerSettings) -> Container:
    python = own_python()
    if settings.runtime == "host":
        return Host(python)
    try:
        return Bubblewrap.on_this_host(python)
    except BubblewrapUnavailable as reason:
        if settings.runtime == "auto":
            return Host(python, fallback_reason=str(reason))
        raise UserError(
            f"container.runtime is bubblewrap, but {reason}. Mend that, or set it to host to run unisolated."
        ) from None
