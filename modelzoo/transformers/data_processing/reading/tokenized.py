"""The examples of a task's records: stored for reading in any order, or tokenized as they are read."""

import itertools
import logging
import mmap
import random
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from csrun.data.batch_source import derive_seed
from csrun.errors import UserError

from ..preparing.answers import describe_counts
from ..preparing.records import Record
from .tasks import Example, Task

log = logging.getLogger(__name__)


class StoredExamples(Dataset[Example]):
    """Keeps the tokens in a temporary file, and only their offsets in memory."""

    def __init__(self, records: Iterable[Record], task: Task) -> None:
        self._offsets, counts = array("q", [0]), task.encoder.counts
        try:
            with tempfile.TemporaryFile() as file:
                for record in records:
                    counts["records"] += 1
                    for values in itertools.chain.from_iterable(task.examples(record)):
                        file.write(values.astype(np.int32).tobytes())
                        self._offsets.append(self._offsets[-1] + len(values))
                if not len(self):
                    raise UserError(f"{task.section}.data gives no example. {describe_counts(counts)}")
                file.flush()
                self._tokens = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.int32)
        except OSError as error:
            raise UserError(
                f"Cannot keep the tokens in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR, or use "
                "HuggingFaceIterableDataProcessor."
            ) from None
        log.info(f"{task.section}: {describe_counts(counts)} {task.show(self[0])}")

    def __len__(self) -> int:
        return len(self._offsets) // 2

    def __getitem__(self, index: int) -> Example:
        start, middle, end = self._offsets[2 * index : 2 * index + 3]
        return Example(self._tokens[start:middle], self._tokens[middle:end])


class StreamedExamples(IterableDataset[Example]):
    """Each of the loader's workers takes every n-th record. `buffer` examples are shuffled at a time."""

    def __init__(self, records: Callable[[], Iterable[Record]], task: Task, buffer: int, seed: int) -> None:
        self._records, self._task, self._buffer, self._seed, self._epoch = records, task, buffer, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Example]:
        index, count = (worker.id, worker.num_workers) if (worker := get_worker_info()) else (0, 1)
        choose, held = random.Random(derive_seed(self._seed, self._epoch, index)), []
        counts, has_shown = self._task.encoder.counts, False
        counts.clear()
        for record in itertools.islice(self._records(), index, None, count):
            counts["records"] += 1
            for example in self._task.examples(record):
                if not (self._epoch or index or has_shown):
                    log.info(f"{self._task.section}: {self._task.show(example)}")
                    has_shown = True
                held.append(example)
                if len(held) > self._buffer:
                    yield held.pop(choose.randrange(len(held)))
        yield from choose.sample(held, len(held))
        if not self._epoch and len(counts) > 1:
            log.info(f"{self._task.section}: {describe_counts(counts)}")
