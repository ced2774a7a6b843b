"""The scheduler that the site file names, imported only when it is used."""

from csrun.launch.containers.choice import choose_container
from csrun.launch.containers.interface import Container
from csrun.launch.schedulers.interface import Scheduler
from csrun.launch.site_file import Site


def choose_scheduler(site: Site, kind: str | None = None) -> Scheduler:
    """`kind` is for a recorded job, whose scheduler need not be the site's present one."""
    kind = kind or site.scheduler.kind
    if kind == "kubernetes":
        from csrun.launch.schedulers.kubernetes import KubernetesScheduler

        return KubernetesScheduler(site)
    if kind == "slurm":
        from csrun.launch.schedulers.slurm import SlurmScheduler

        return SlurmScheduler(site)
    from csrun.launch.schedulers.local import LocalScheduler

    return LocalScheduler(site)


def container_for(site: Site) -> Container:
    if site.scheduler.kind == "kubernetes":
        from csrun.launch.containers.pod import Pod

        return Pod(site.container)
    return choose_container(site.container)
