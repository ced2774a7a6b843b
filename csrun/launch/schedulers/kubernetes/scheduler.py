"""Run a job as a Kubernetes batch Job, with one pod for each node."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from csrun.errors import UserError
from csrun.launch.containers.image import User
from csrun.launch.containers.interface import Container
from csrun.launch.containers.pod import supervised_args
from csrun.launch.job.output import is_interactive
from csrun.launch.job.record import Record
from csrun.launch.job.spec import Allocation, Invocation, Job
from csrun.launch.job.supervisor import signals_blocked
from csrun.launch.schedulers.interface import Node, Scheduler, Status
from csrun.launch.schedulers.kubernetes.api import Cluster
from csrun.launch.schedulers.kubernetes.attached import JobWatcher
from csrun.launch.schedulers.kubernetes.guard import guarded
from csrun.launch.schedulers.kubernetes.manifest import manifest_of, system_resource
from csrun.launch.schedulers.kubernetes.pods import job_status, output_of, stop
from csrun.launch.schedulers.kubernetes.status import node_of
from csrun.launch.site.file import Site


class KubernetesScheduler(Scheduler):
    name = "kubernetes"

    def __init__(self, site: Site) -> None:
        self._site = site
        self._handle = {
            "address": site.mgmt_address or "",
            "certificate": site.credentials_path or "",
            "namespace": site.scheduler.namespace or "",
        }

    def cores_for(self, allocation: Allocation) -> int | None:
        return allocation.cores_per_node

    def nodes_for(self, allocation: Allocation, detached: bool) -> int:
        """The pods of a Job are all alike, so each takes a system. With too few, they could never all run."""
        if system := system_resource(self._site):
            with contextlib.suppress(UserError):  # a dry run needs no cluster, and a real one will say so
                if 0 < sum((node.systems or 0) // system[1] for node in self.nodes()) < allocation.nodes:
                    return 1
        return allocation.nodes

    def notices(self, job: Job) -> list[str]:
        if is_interactive(job.command) and not job.detached:
            raise UserError(f"A Kubernetes job has no terminal, so give {job.command[0]} a script to run.")
        notices = []
        if job.needs_system and job.allocation.nodes > job.nodes:
            notices.append(
                f"The cluster has too few of scheduler.gres for {job.allocation.nodes} pods, so the job "
                "runs once, in one."
            )
        if unused := [
            f"scheduler.{key}"
            for key in ("partition", "account", "network")
            if getattr(self._site.scheduler, key)
        ]:
            notices.append(f"Kubernetes has no use for {' and '.join(unused)}.")
        return notices

    def request(self, job: Job, container: Container) -> Invocation:
        request = container.request(job, supervised_args(job))
        return replace(request, manifest=manifest_of(job, request, self._site, User.calling()))

    def run(self, job: Job, request: Invocation, record: Record) -> int:
        cluster = self._connect(record)
        with signals_blocked(), guarded(job.id, record.handle):
            try:
                cluster.create(request.manifest or {})
                return JobWatcher(cluster, record).attend()
            finally:
                with contextlib.suppress(UserError):
                    cluster.delete(job.id)

    def detach(self, job: Job, request: Invocation, record: Record) -> None:
        self._connect(record).create(request.manifest or {})

    def statuses(self, records: Sequence[Record]) -> dict[str, Status]:
        statuses = {}
        for record in records:
            cluster = self._cluster_of(record)
            if status := job_status(cluster, record.id):
                statuses[record.id] = status
                cannot_start = status.ended and status.exit_code is None
                if cannot_start and record.detached and record.uid == os.getuid():
                    cluster.delete(record.id)  # what we report as failed must not start later
        return statuses

    def cancel(self, record: Record) -> None:
        if not record.signal_launcher(signal.SIGTERM):
            stop(self._cluster_of(record), record.id)

    def logs(self, record: Record, follow: bool) -> Iterator[bytes] | None:
        return self._detached_output(record, follow) if record.detached else None

    def log_tail(self, record: Record) -> bytes | None:
        return self._cluster_of(record).last_lines(record.id) if record.detached else None

    def nodes(self) -> list[Node]:
        cluster, system = Cluster(**self._handle), system_resource(self._site)
        pods = cluster.running_pods()
        return [node_of(node, pods, system[0] if system else None) for node in cluster.nodes()]

    def _connect(self, record: Record) -> Cluster:
        cluster = Cluster(**self._handle)
        record.update(handle={**self._handle, "namespace": cluster.namespace})
        return cluster

    def _cluster_of(self, record: Record) -> Cluster:
        """Another user's record must not choose the server that our credentials go to."""
        trusted = self._handle if record.uid == os.getuid() else ["namespace"]
        return Cluster(**self._handle | {key: record.handle[key] for key in trusted if key in record.handle})

    def _detached_output(self, record: Record, follow: bool) -> Iterator[bytes]:
        cluster = self._cluster_of(record)
        while follow and (status := job_status(cluster, record.id)) and not (status.started or status.ended):
            time.sleep(1)
        if (status := job_status(cluster, record.id)) and status.started:
            yield from output_of(cluster, record.id, follow)
