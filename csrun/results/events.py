"""Writes TensorBoard event files. SummaryWriter starts a thread, which is unsafe as the pipeline forks."""

import logging
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from csrun.results.model_dir import writing

log = logging.getLogger(__name__)


class EventFile:
    """One event file. Each write opens it anew, so a fork inherits no buffer and a kill loses nothing."""

    def __init__(self, folder: Path) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads files in order of name
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{socket.gethostname()}.{os.getpid()}"
        self.path = folder / name
        self._size, self._has_warned = 0, False
        with writing(self.path):
            self.path.touch()

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        try:
            if not self._size:
                self._append(file_version="brain.Event:2")
            self._append(step=step, summary=Summary(value=values))
        except OSError as error:  # a full disk should not end the job
            with suppress(OSError):
                os.truncate(self.path, self._size)  # half a record would hide all that follow it
            if not self._has_warned:
                log.warning("Cannot write %s: %s. It will lack steps.", self.path, error.strerror)
            self._has_warned = True

    def _append(self, **fields: Any) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            end = file.tell()
        self._size = end
