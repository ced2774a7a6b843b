"""The coordinator's end of a running pipeline. It starts the stages on some steps and hears their results."""

import math
import mmap
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from csrun.data.batch_layout import Layout
from csrun.data.batch_source import BatchSource, Position
from csrun.distributed.allreduce import Lookup, Post
from csrun.distributed.nodes import Nodes
from csrun.errors import UserError
from csrun.model_api.model_state import named_state
from csrun.optim.update_rule import UpdateRule
from csrun.plan.plan import Plan
from csrun.results.timeline import Span, Timeline
from csrun.runtime.inputs import REWIND, BadBatch, NewLayout, Route, feed
from csrun.runtime.link import Link
from csrun.runtime.local_reduce import ReplicaChannel
from csrun.runtime.messages import BatchReport, StageSummary, unpack
from csrun.runtime.shared_memory import SharedMemory, share
from csrun.runtime.stage import StageSetup
from csrun.runtime.stopwatch import Timed
from csrun.runtime.stream import Stream
from csrun.runtime.supervisor import Failure, Supervisor, Worker, naming_shortages
from csrun.runtime.updater import adopt_state
from csrun.runtime.weight_store import WeightStore
from csrun.runtime.worker import StepContext, run_helper, run_leader
from csrun.system.heap import return_freed_memory

INPUT_DEPTH = 4  # batches that each input worker may load ahead
STALL_SECONDS, STALL_BATCHES = 900, 10

_Closable = TypeVar("_Closable", Stream, Link, ReplicaChannel, SharedMemory, Supervisor)


class Programs(NamedTuple):
    folder_of: Callable[[int], Path]
    plan: Plan
    key: int
    route: Callable[[Layout], Route]  # builds the programs for a batch's layout


class InputSpec(NamedTuple):
    source: BatchSource
    start: Position
    limit: int | None
    workers: int


class BatchResult(NamedTuple):
    route: int
    dropped: int  # a route that no later batch takes, or 0
    samples: int
    position: Position
    loss: float
    outputs: list[Tensor]  # those after the loss
    norms: tuple[float, float] | None  # of all the gradients, and all the weights that they changed
    ended: float
    skipped_share: float  # of the arithmetic, which was on dead tokens


class RuntimeContext(NamedTuple):
    """What the job gives a pipeline besides its plan."""

    store: WeightStore
    nodes: Nodes | None
    stall_seconds: int | None = None  # None follows the plan, and 0 waits for ever

    def patience(self, plan: Plan | None = None) -> float:
        usual = max(STALL_SECONDS, STALL_BATCHES * plan.batch_size / plan.est_samples_per_sec if plan else 0)
        return usual if self.stall_seconds is None else self.stall_seconds


def _share_state(model: torch.nn.Module, update: UpdateRule | None, store: WeightStore | None) -> None:
    """The stages change the very tensors that the coordinator saves."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    aliases = [value for value in attributes if isinstance(value, Tensor) and value.layout is torch.strided]
    kept = [value for state in update.optimizer.state.values() for value in state.values()] if update else []
    tensors = [*named_state(model).values(), *(value for value in kept if isinstance(value, Tensor))]
    share(tensors, aliases, store.place if store else None)


def _addresses(model: torch.nn.Module) -> dict[str, int]:
    return {name: tensor.data_ptr() for name, tensor in named_state(model).items()}


class Coordinator:
    @naming_shortages()
    def __init__(
        self,
        programs: Programs,
        model: torch.nn.Module,
        update: UpdateRule | None,
        seed: int,
        inputs: InputSpec,
        systems: RuntimeContext,
    ) -> None:
        plan, nodes = programs.plan, systems.nodes
        self._store = store = systems.store if plan.streams_weights else None
        _share_state(model, update, store)
        return_freed_memory()  # or every worker would inherit it
        self._programs, self._update, self._state = programs, update, named_state(model)
        self._model, self._addresses = model, _addresses(model)
        self._routes: dict[int, Route] = {}
        self._nodes = nodes if plan.num_nodes > 1 else None
        self._lookups: dict[Worker, str] = {}
        self._timed: dict[int, dict[str, list[Span]]] = {}  # by step and worker; a few dozen steps at most
        self._bad_batch: str | None = None
        self._stopping = mmap.mmap(-1, 1)
        self._reports: list[deque[BatchReport]] = [deque() for _ in plan.stages]
        self.latest: dict[int, StageSummary] = {}  # by stage; while they work, only those that have ended
        with ExitStack() as stack:

            def owned(part: _Closable) -> _Closable:
                return stack.enter_context(closing(part))

            new_memory = store.new_file if store else SharedMemory
            local = range(plan.num_systems // plan.num_nodes)
            self._supervisor = supervisor = Supervisor(systems.patience(plan), has_peers=bool(self._nodes))
            streams = [owned(Stream(INPUT_DEPTH)) for _ in range(inputs.workers)]
            links = [[owned(Link()) for _ in plan.stages[1:]] for _ in local]
            seats = [
                [owned(ReplicaChannel(new_memory())) for _ in local]
                for _ in plan.stages
                if plan.num_systems > 1
            ]
            self._memories = [owned(new_memory()) for _ in plan.stages]
            owned(supervisor)
            if nodes:
                for line in nodes.lines:
                    supervisor.watch(line, partial(nodes.read, line))
            self._inputs = []
            for index, stream in enumerate(streams):
                work = partial(feed, inputs.source, inputs.start, inputs.limit, index, len(streams), stream)
                self._inputs.append(supervisor.start(f"input worker {index}", work))
            node = self._nodes.node if self._nodes else 0
            setup = StageSetup(programs.folder_of, programs.key, plan, self._state, node, links, seats, store)
            self._start_stages(
                setup, StepContext(update, seed, streams, self._memories, self._stopping, self._nodes)
            )
            self.close = stack.pop_all().close

    def _start_stages(self, setup: StageSetup, lead: StepContext) -> None:
        self._stages = []
        for index, stage in enumerate(setup.plan.stages):
            start = partial(self._supervisor.start, threads=stage.threads, heap_bytes=stage.est_bytes)
            self._stages.append(start(f"stage {index}", partial(run_leader, index, setup, lead)))
            for system in range(1, len(setup.links)):
                start(f"stage {index} of system {system}", partial(run_helper, index, system, setup))
        while len(self.latest) < len(self._stages):
            self._listen()

    def run(self, steps: range) -> Iterator[BatchResult]:
        """Once it is exhausted, the stages are idle and the model and the optimizer are up to date."""
        self.latest = {}
        if self._store:
            self._store.evict()  # of what a checkpoint has read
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

    def can_rewind(self) -> bool:
        """Whether the workers are alive, and still share the model's tensors."""
        is_alive = all(worker.process.is_alive() for worker in self._supervisor.workers)
        return is_alive and _addresses(self._model) == self._addresses

    def rewind(self) -> None:
        """Go back to the start of the data, which must have ended, and measure afresh."""
        self.latest, self._timed = {}, {}
        for worker in (*self._inputs, *self._stages):
            worker.send(REWIND)
        while len(self.latest) < len(self._stages):
            self._listen()

    def stop_early(self) -> None:
        self._stopping[0] = 1

    @property
    def timeline(self) -> Timeline | None:
        """Of the latest step that was timed in the most workers."""
        if not self._timed:
            return None
        step = max(self._timed, key=lambda step: (len(self._timed[step]), step))
        order = [worker.name for worker in self._supervisor.workers]
        return Timeline(step, {name: self._timed[step][name] for name in order if name in self._timed[step]})

    def _listen(self) -> None:
        for worker, message in self._supervisor.listen():
            if isinstance(message, NewLayout):
                worker.send(self._route(message.layout))
            elif isinstance(message, BadBatch):
                self._bad_batch = self._bad_batch or message.text
            elif isinstance(message, Timed):
                self._timed.setdefault(message.step, {}).setdefault(worker.name, []).extend(message.spans)
            elif isinstance(message, Lookup):
                self._lookups[worker] = message.key
            elif isinstance(message, Post) and self._nodes:
                self._nodes.post(*message)
            else:
                self._hear_stage(worker, message)
        posted = self._nodes.posted if self._nodes else {}
        for worker in [worker for worker, key in self._lookups.items() if key in posted]:
            worker.send(posted[self._lookups.pop(worker)])

    def _hear_stage(self, worker: Worker, message: StageSummary | list[BatchReport]) -> None:
        index = self._stages.index(worker)
        if isinstance(message, StageSummary):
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
        self._routes[route.number] = route
        return route

    def _combine(self, reports: list[BatchReport]) -> BatchResult:
        _, route, dropped, epoch, batch, *_ = reports[0].header
        wiring = self._routes[route].wiring
        self._routes.pop(dropped, None)
        outputs = {
            number: packed
            for numbers, report in zip(wiring.outputs, reports, strict=True)
            for number, packed in zip(numbers, report.outputs, strict=True)
        }
        norms = None
        if squares := [report.squared_norms for report in reports if report.squared_norms]:
            norms = math.sqrt(sum(a for a, _ in squares)), math.sqrt(sum(b for _, b in squares))
        others = [unpack(outputs[number]) for number in range(1, len(outputs))]
        skipped = others.pop().item() if wiring.tells_skipped_share else 0.0
        position, ended = Position(epoch, batch), max(report.ended for report in reports)
        return BatchResult(
            route, dropped, wiring.batch_size, position, outputs[0][0], others, norms, ended, skipped
        )
