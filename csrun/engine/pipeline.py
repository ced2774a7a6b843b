"""The chief's end of a running pipeline. It starts the stages on some steps and hears their results."""

import math
import mmap
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from csrun.engine.inputs import BadBatch, NewLayout, Route, feed
from csrun.engine.link import Link
from csrun.engine.memory import SharedMemory, share
from csrun.engine.processes import Failure, Supervisor, Worker
from csrun.engine.stage import BatchReport, Idle, StageSetup, run_stage, unpack
from csrun.engine.stream import Stream
from csrun.engine.updater import adopt_state
from csrun.errors import UserError
from csrun.plan.plan import Plan
from csrun.plan.wiring import Wiring, program_folder
from csrun.state.batch_layout import Layout
from csrun.state.batches import BatchSource, Position
from csrun.state.model_state import named_state
from csrun.state.update import UpdateRule

INPUT_DEPTH = 4  # batches that each input worker may load ahead


class Programs(NamedTuple):
    folder: Path
    plan: Plan
    key: int
    route: Callable[[Layout], Route]  # builds the programs for a batch's layout


class Feed(NamedTuple):
    source: BatchSource
    start: Position
    limit: int | None
    workers: int


class BatchResult(NamedTuple):
    layout: int
    samples: int
    position: Position
    loss: float
    outputs: list[Tensor]  # those after the loss
    norms: tuple[float, float] | None  # of all the gradients, and all the weights that they changed


def share_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
    """The stages change the very tensors that the chief saves."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    aliases = [value for value in attributes if isinstance(value, Tensor) and value.layout is torch.strided]
    share(named_state(model).values(), aliases)
    if optimizer:
        share(
            value
            for state in optimizer.state.values()
            for value in state.values()
            if isinstance(value, Tensor)
        )


class Pipeline:
    def __init__(
        self, programs: Programs, model: torch.nn.Module, update: UpdateRule | None, seed: int, inputs: Feed
    ) -> None:
        self._programs, self._update, self._state = programs, update, named_state(model)
        self._wirings: dict[int, Wiring] = {}
        self._bad_batch: str | None = None
        self._stopping = mmap.mmap(-1, 1)
        stages = programs.plan.stages
        self._reports: list[deque[BatchReport]] = [deque() for _ in stages]
        self.latest: dict[int, Idle] = {}  # by stage; while they work, only those that have ended
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(Stream(INPUT_DEPTH))) for _ in range(inputs.workers)]
            links = [stack.enter_context(closing(Link())) for _ in stages[1:]]
            self._memories = [stack.enter_context(closing(SharedMemory())) for _ in stages]
            self._supervisor = supervisor = stack.enter_context(closing(Supervisor()))
            for index, stream in enumerate(streams):
                work = partial(feed, inputs.source, inputs.start, inputs.limit, index, len(streams), stream)
                supervisor.start(f"input worker {index}", work)
            setup = StageSetup(
                programs.folder, programs.key, self._state, update, seed, streams, links, self._stopping
            )
            self._stages = [
                supervisor.start(
                    f"stage {index}", partial(run_stage, index, setup, memory), stage.threads, stage.est_bytes
                )
                for index, (stage, memory) in enumerate(zip(stages, self._memories, strict=True))
            ]
            while len(self.latest) < len(stages):
                self._listen()
            self.close = stack.pop_all().close

    def run(self, steps: range) -> Iterator[BatchResult]:
        """Once it is exhausted, the stages are idle and the model and the optimizer are up to date."""
        self.latest = {}
        for stage in self._stages:
            stage.send(steps)
        missing = len(steps) * (self._update.batches_per_step if self._update else 1)
        while len(self.latest) < len(self._stages):
            self._listen()
            while all(self._reports):
                missing -= 1
                yield self._combine([reports.popleft() for reports in self._reports])
        if missing and self._bad_batch and not self._stopping[0]:
            raise UserError(self._bad_batch)

    def stop_early(self) -> None:
        self._stopping[0] = 1

    def _listen(self) -> None:
        for worker, message in self._supervisor.listen():
            if isinstance(message, NewLayout):
                worker.send(self._route(message.layout))
            elif isinstance(message, BadBatch):
                self._bad_batch = self._bad_batch or message.text
            else:
                self._hear_stage(worker, message)

    def _hear_stage(self, worker: Worker, message: Idle | list[BatchReport]) -> None:
        index = self._stages.index(worker)
        if isinstance(message, Idle):
            self.latest[index] = message
            if self._update:
                adopt_state(
                    message.optimizer_state, self._memories[index], self._update.optimizer, self._state
                )
        else:
            self._reports[index] += message

    def _route(self, layout: Layout) -> Route | Failure:
        try:
            route = self._programs.route(layout)
        except UserError as error:
            return Failure(str(error))
        self._wirings[route.key] = Wiring.read(program_folder(self._programs.folder, route.key))
        return route

    def _combine(self, reports: list[BatchReport]) -> BatchResult:
        key, layout, epoch, batch = reports[0].header
        wiring = self._wirings[key]
        outputs = {
            number: packed
            for numbers, report in zip(wiring.outputs, reports, strict=True)
            for number, packed in zip(numbers, report.outputs, strict=True)
        }
        norms = None
        if squares := [report.squared_norms for report in reports if report.squared_norms]:
            norms = math.sqrt(sum(a for a, _ in squares)), math.sqrt(sum(b for _, b in squares))
        others = [unpack(outputs[number]) for number in range(1, len(outputs))]
        return BatchResult(layout, wiring.batch_size, Position(epoch, batch), outputs[0][0], others, norms)
