"""Watch an attached Kubernetes job until it ends, forwarding its output and the launcher's stop signals."""

import os
import signal
import time

from csrun.errors import UserError
from csrun.launch.job.output import start_thread, write_all
from csrun.launch.job.record import Record
from csrun.launch.job.spec import TERMINATED, status_of_signal
from csrun.launch.job.supervisor import is_stop_signal, next_signal, print_notice
from csrun.launch.schedulers.interface import Status
from csrun.launch.schedulers.kubernetes.api import Cluster, Unreachable
from csrun.launch.schedulers.kubernetes.pods import job_status, output_of, stop_job


class JobWatcher:
    """Polls one job's status, less often as time passes. Use it inside `signals_blocked`."""

    def __init__(self, cluster: Cluster, record: Record) -> None:
        self._cluster = cluster
        self._record = record
        self._printed: set[str] = set()
        self._stopped_by: int | None = None  # the signal that asked the launcher to stop
        self._stop_is_pending = False
        self._poll_sec = 0.1

    def wait(self) -> int:
        """Wait for the job to end, and return its status."""
        while not ((status := self._next_status()).started or status.ended):
            if self._stopped_by:
                return status_of_signal(self._stopped_by)
        if not status.started and status.exit_code is None and not self._is_cancelled():
            raise UserError(f"{status.reason}.")
        self._record.update(started=status.started)
        self._poll_sec = 0.1
        copier = start_thread(self._copy_output)
        while not status.ended:
            status = self._next_status()
        while copier.is_alive() and not is_stop_signal(next_signal(0.05)):
            pass
        if status.reason:
            self._print_once(f"{status.reason}.")
        if status.exit_code is None:
            return TERMINATED if self._is_cancelled() else 1
        if status.exit_code == TERMINATED and self._stopped_by:
            return status_of_signal(self._stopped_by)
        return status.exit_code

    def _next_status(self) -> Status:
        if is_stop_signal(number := next_signal(self._poll_sec)):
            if (
                self._stopped_by and self._stop_is_pending
            ):  # a second signal, and the cluster is still unreachable
                raise UserError(f"{self._record.id} may still run. Stop it with `kubectl delete job`.")
            self._stopped_by, self._stop_is_pending, self._poll_sec = number, True, 0.1
        self._poll_sec = min(self._poll_sec * 1.1, 3)
        try:
            if self._stop_is_pending:
                stop_job(self._cluster, self._record.id)
                self._stop_is_pending = False
            status = job_status(self._cluster, self._record.id)
        except Unreachable as error:  # the job keeps running, so wait for the cluster to come back
            self._print_once(f"{error} Still trying.")
            return Status()
        if status is None:
            if self._stopped_by:
                return Status(ended=time.time(), exit_code=TERMINATED)
            return Status(ended=time.time(), reason="The Job was deleted")
        if status.reason and not status.ended:
            self._print_once(f"{status.reason}.")
        return status

    def _copy_output(self) -> None:
        try:
            for line in output_of(self._cluster, self._record.id, follow=True):
                write_all(1, line)
        except UserError as error:
            self._print_once(f"The job's output cannot be read. {error}")
        except OSError:  # as in `csrun_wse ... | head`
            os.kill(os.getpid(), signal.SIGTERM)

    def _is_cancelled(self) -> bool:
        return bool(self._stopped_by) or self._record.reread().cancelled

    def _print_once(self, message: str) -> None:
        if message not in self._printed:
            self._printed.add(message)
            print_notice(message)
