"""Run a job as a Kubernetes batch Job, with one pod for each node."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from csrun.errors import UserError
from csrun.launch.containers.image import User
from csrun.launch.containers.interface import Container
from csrun.launch.containers.pod import supervised_args
from csrun.launch.job import Allocation, Job, Request, status_after
from csrun.launch.output import in_background, is_session, write_all
from csrun.launch.record import Record
from csrun.launch.schedulers.interface import Node, Status
from csrun.launch.schedulers.kubernetes_api import Cluster, Unreachable
from csrun.launch.schedulers.kubernetes_guard import guarded
from csrun.launch.schedulers.kubernetes_manifest import manifest_of, system_resource
from csrun.launch.schedulers.kubernetes_pods import look_up, output_of, stop
from csrun.launch.schedulers.kubernetes_status import node_of
from csrun.launch.site_file import Site
from csrun.launch.supervisor import ends_the_wait, next_signal, signals_held

_TERMINATED = 128 + signal.SIGTERM


class KubernetesScheduler:
    name = "kubernetes"

    def __init__(self, site: Site) -> None:
        self._site = site
        self._handle = {
            "address": site.mgmt_address or "",
            "certificate": site.credentials_path or "",
            "namespace": site.scheduler.namespace or site.mgmt_namespace or "",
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
        if is_session(job.command) and not job.detached:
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

    def request(self, job: Job, container: Container) -> Request:
        request = container.request(job, supervised_args(job))
        return replace(request, manifest=manifest_of(job, request, self._site, User.calling()))

    def run(self, job: Job, request: Request, record: Record) -> int:
        cluster = self._connect(record)
        with signals_held(), guarded(job.id, record.handle):
            try:
                cluster.create(request.manifest or {})
                return _Attendant(cluster, record).attend()
            finally:
                with contextlib.suppress(UserError):
                    cluster.delete(job.id)

    def detach(self, job: Job, request: Request, record: Record) -> None:
        self._connect(record).create(request.manifest or {})

    def statuses(self, records: Sequence[Record]) -> dict[str, Status]:
        statuses = {}
        for record in records:
            cluster = self._cluster_of(record)
            if status := look_up(cluster, record.id):
                statuses[record.id] = status
                if (
                    status.ended
                    and status.exit_code is None
                    and record.detached
                    and record.uid == os.getuid()
                ):
                    cluster.delete(record.id)  # what we report as failed must not start later
        return statuses

    def cancel(self, record: Record) -> None:
        if not record.signal_launcher(signal.SIGTERM):
            stop(self._cluster_of(record), record.id)

    def logs(self, record: Record, follow: bool) -> Iterator[bytes] | None:
        return self._detached_output(record, follow) if record.detached else None

    def end_of_logs(self, record: Record) -> bytes | None:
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
        while follow and (status := look_up(cluster, record.id)) and not (status.started or status.ended):
            time.sleep(1)
        if (status := look_up(cluster, record.id)) and status.started:
            yield from output_of(cluster, record.id, follow)


class _Attendant:
    """Follows an attached job from its wait to its end. Call it with the signals held."""

    def __init__(self, cluster: Cluster, record: Record) -> None:
        self._cluster = cluster
        self._record = record
        self._said: set[str] = set()
        self._stopped_by: int | None = None
        self._must_stop = False
        self._pause_sec = 0.1

    def attend(self) -> int:
        while not ((status := self._next_status()).started or status.ended):
            if self._stopped_by:
                return status_after(self._stopped_by)
        if not status.started and status.exit_code is None and not self._is_cancelled():
            raise UserError(f"{status.reason}.")
        self._record.update(started=status.started)
        self._pause_sec = 0.1
        copier = in_background(self._copy_output)
        while not status.ended:
            status = self._next_status()
        while copier.is_alive() and not ends_the_wait(next_signal(0.05)):
            pass
        self._say(status.reason and f"{status.reason}.")
        if status.exit_code is None:
            return _TERMINATED if self._is_cancelled() else 1
        is_interrupted = status.exit_code == _TERMINATED and self._stopped_by
        return status_after(self._stopped_by or 0) if is_interrupted else status.exit_code

    def _next_status(self) -> Status:
        if ends_the_wait(number := next_signal(self._pause_sec)):
            if self._stopped_by and self._must_stop:  # asked twice, and the cluster still does not answer
                raise UserError(f"{self._record.id} may still run. Stop it with `kubectl delete job`.")
            self._stopped_by, self._must_stop, self._pause_sec = number, True, 0.1
        self._pause_sec = min(self._pause_sec * 1.1, 3)
        try:
            if self._must_stop:
                stop(self._cluster, self._record.id)
                self._must_stop = False
            status = look_up(self._cluster, self._record.id)
        except Unreachable as error:  # the job runs on, so wait for the cluster to come back
            self._say(f"{error} Still trying.")
            return Status()
        if status is None:
            gone = _TERMINATED if self._stopped_by else None
            return Status(None, time.time(), gone, "" if gone else "The Job was deleted")
        if not status.ended:
            self._say(status.reason and f"{status.reason}.")
        return status

    def _copy_output(self) -> None:
        try:
            for line in output_of(self._cluster, self._record.id, follow=True):
                write_all(1, line)
        except UserError as error:
            self._say(f"The job's output cannot be read. {error}")
        except OSError:  # as in `csrun_wse ... | head`
            os.kill(os.getpid(), signal.SIGTERM)

    def _is_cancelled(self) -> bool:
        with contextlib.suppress(OSError, UserError):
            return bool(self._stopped_by) or Record.read(self._record.path(".")).cancelled
        return False

    def _say(self, message: str) -> None:
        if message and message not in self._said:
            self._said.add(message)
            with contextlib.suppress(OSError):
                print(message, file=sys.stderr)
