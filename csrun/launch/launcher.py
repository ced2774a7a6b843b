"""The way of every job: order + site file -> Job -> checks -> record -> scheduler -> container."""

import contextlib
import signal
import sys
from dataclasses import dataclass, replace
from typing import Self

from csrun.errors import UserError
from csrun.launch.containers.interface import Container
from csrun.launch.job.builder import JobOptions, allocate, build_job
from csrun.launch.job.output import is_interactive, logged_to
from csrun.launch.job.record import Record
from csrun.launch.job.spec import INTERRUPTED, Invocation, Job, exit_code_of
from csrun.launch.job.state_dir import STATE_DIR_VARIABLE, find_state_dir, make_state_dir
from csrun.launch.schedulers.interface import Scheduler, choose_scheduler, container_for
from csrun.launch.site.file import SiteFile
from csrun.launch.site.limits import check_job_count, check_limits
from csrun.system import locks


@dataclass(frozen=True)
class Launch:
    site_file: SiteFile
    job: Job
    scheduler: Scheduler
    container: Container
    request: Invocation
    notices: list[str]

    @classmethod
    def prepare(cls, order: JobOptions, site_file: SiteFile) -> Self:
        """Check everything that can be checked, and change nothing."""
        site = site_file.site
        allocation = allocate(site, order.allocation)
        scheduler = choose_scheduler(site)
        # A terminal is on one node, and what is typed there could not start on the others.
        spans = (
            order.device == "CSX"
            and allocation.nodes > 1
            and (order.detach or not is_interactive(order.command))
        )
        nodes = scheduler.nodes_for(allocation, order.detach) if spans else 1
        job = build_job(order, site_file, allocation, scheduler.cores_for(allocation), nodes)
        check_limits(job, site_file)
        if not allocation.alloc_node:  # only now, so that it still compiles for the cluster's cores
            site = replace(site, scheduler=replace(site.scheduler, kind="local"))
            scheduler = choose_scheduler(site)
        container = container_for(site)
        request = scheduler.request(job, container)

        notices = container.notices(job) + scheduler.notices(job)
        unused = [key for key in ("mgmt_address", "credentials_path") if getattr(site, key)]
        if unused and site_file.site.scheduler.kind != "kubernetes":
            notices.append(f"The {scheduler.name} scheduler has no use for {' and '.join(unused)}.")
        return cls(site_file, job, scheduler, container, request, notices)

    @property
    def where(self) -> str:
        return f"{self.scheduler.name} scheduler, {self.container.name} runtime"

    def start(self) -> int:
        """Return the job's exit status, or print its id and return 0 if it is detached."""
        record = self._record()
        try:
            if self.job.detached:
                self.scheduler.detach(self.job, self.request, record)
                print(self.job.id)
                return 0
            status = self._run(record)
        except UserError:
            if record.started is None:  # else it may still run, and its scheduler will know
                record.finish(None, "It could not be started")  # the error may quote what is private
            raise
        record.finish(exit_code_of(status))
        if status == INTERRUPTED:  # a shell leaves its loop or script only if the command dies of Ctrl-C
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        return exit_code_of(status)

    def _run(self, record: Record) -> int:
        with contextlib.ExitStack() as stack:
            if not is_interactive(self.job.command):
                with contextlib.suppress(OSError):  # there is no record, or a stream is closed
                    stack.enter_context(logged_to(record.path("output.log")))
            return self.scheduler.run(self.job, self.request, record)

    def _record(self) -> Record:
        site, job = self.site_file.site, self.job
        record = Record.of(job, self.scheduler.name)
        try:
            state_dir = make_state_dir(site)
            with contextlib.ExitStack() as stack:
                if site.limits.max_jobs_per_user:
                    stack.enter_context(locks.exclusively(state_dir))
                    check_job_count(self.site_file, state_dir)
                record.publish(state_dir / job.id, job)
        except OSError as error:
            problem = f"Cannot write job records in {find_state_dir(site)} ({error.strerror})"
            remedy = f"Mend that, or name another folder with state_dir or {STATE_DIR_VARIABLE}."
            if need := self._need_for_a_record():
                raise UserError(f"{problem}, and {need} needs them. {remedy}") from None
            print(f"{problem}, so csctl will not show this job. {remedy}", file=sys.stderr)
        return record

    def _need_for_a_record(self) -> str | None:
        site = self.site_file.site
        needs = {
            "--detach": self.job.detached,
            "systems.count": site.systems.count and self.job.needs_system and self.scheduler.name == "local",
            "limits.max_jobs_per_user": site.limits.max_jobs_per_user,
        }
        return next((name for name, applies in needs.items() if applies), None)
