"""Keeps last_run.json and report.html up to date while a run goes on, and however it ends."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from csrun.config.runconfig import RunConfig
from csrun.errors import UserError
from csrun.results.model_dir import ModelDir
from csrun.results.report.page import write_report
from csrun.results.run_record import Outcome, RunRecord, read_run
from csrun.system.sigterm import Terminated

log = logging.getLogger(__name__)

REFRESH_SECONDS = 30
TIME_SHARE = 0.005  # the most that refreshing may take, which a long run's curves would pass
MAX_ERROR_LETTERS = 2000


class ReportKeeper:
    def __init__(self, run: RunConfig) -> None:
        self._model_dir, self._summary_dir = ModelDir(run.model_dir), run.summary_dir
        self._main_mode = "train" if run.trains else "eval"
        self._sources: dict[str, Callable[[], RunRecord]] = {}  # by mode, while it is at work
        self._latest: dict[str, RunRecord] = {}  # by mode, of this run
        self._due = 0.0
        self._warned = False

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Around the whole run, so that a failure before its first step is shown too."""
        with self._never_failing_the_run():
            self._record(self._main_mode, "running")
        try:
            yield
        except BaseException as error:
            self._refresh(*_ending(error))
            raise
        self._refresh("finished")

    @contextmanager
    def tracking(self, mode: str, source: Callable[[], RunRecord]) -> Iterator[None]:
        """Around the work of one executor, whose memory must be free for the next."""
        self._sources[mode] = source
        ending: tuple[Outcome, str] = "finished", ""
        try:
            yield
        except BaseException as error:
            ending = _ending(error)
            raise
        finally:
            with self._never_failing_the_run():
                self._record(mode, *(("running", "") if mode == self._main_mode else ending))
            del self._sources[mode]

    def refresh_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._refresh("running")

    def _refresh(self, outcome: Outcome, error: str = "") -> None:
        start = time.monotonic()
        with self._never_failing_the_run():
            for mode in {self._main_mode, *self._sources}:
                self._record(mode, outcome, error)
            write_report(self._model_dir)
        self._due = time.monotonic() + max(REFRESH_SECONDS, (time.monotonic() - start) / TIME_SHARE)

    def _record(self, mode: str, outcome: Outcome, error: str = "") -> None:
        record = self._sources[mode]() if mode in self._sources else RunRecord(mode)
        known = self._latest.get(mode)
        if known and not record.performance and (known.performance or mode not in self._sources):
            record = known
        self._latest[mode] = record
        if not record.performance and (earlier := read_run(self._model_dir, mode)) and earlier.performance:
            record = replace(earlier, figures_are_older=True)
        if not record.figures_are_older and self._summary_dir:
            record = replace(record, summary_dir=str(self._summary_dir.absolute()))
        replace(record, outcome=outcome, error=error, time=time.time()).write(self._model_dir)

    @contextmanager
    def _never_failing_the_run(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                log.warning("The report was not written, which does not affect the run: %s", error)
            self._warned = True


def _ending(error: BaseException) -> tuple[Outcome, str]:
    if isinstance(error, Terminated | KeyboardInterrupt):
        return "stopped", ""
    text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return "failed", text if len(text) < MAX_ERROR_LETTERS else f"…{text[-MAX_ERROR_LETTERS:]}"
