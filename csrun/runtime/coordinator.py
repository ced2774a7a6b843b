"""The coordinator: it forks a pipeline's workers, asks the stages for steps, and collects their results."""

import mmap
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from csrun.data.batch_layout import PackedTensor, unpack
from csrun.data.input_workers import BadBatch, InputWorkers, Retired
from csrun.distributed.nodes import Nodes
from csrun.errors import OpFailed, UserError
from csrun.model_api.model_state import named_state
from csrun.optim.update_rule import UpdateRule
from csrun.plan.plan import Plan
from csrun.plan.wiring import Wiring
from csrun.results.timeline import Span, Timeline
from csrun.runtime.inputs import REWIND, Inputs, RouteRequest, StreamSender
from csrun.runtime.local_reduce import ReplicaChannel
from csrun.runtime.reports import BatchReport, StageSummary, TimedBatch
from csrun.runtime.shared_memory import SharedMemory, move_to_shared_memory
from csrun.runtime.stage import Programs, StageSetup
from csrun.runtime.stream import BatchHeader, Link, Stream
from csrun.runtime.updater import SharedTensorRef, import_new_state
from csrun.runtime.weight_store import WeightStore
from csrun.runtime.worker import StepContext, run_replica, run_stage
from csrun.system.heap import return_freed_memory
from csrun.system.supervisor import Supervisor, explain_resource_errors

INPUT_DEPTH = 4  # how many batches each input worker may load ahead, unless its prefetch_factor is larger
LAST_REPORT_SECONDS = 1.0
STALL_SECONDS, STALL_BATCHES = 900, 10  # the default stall timeout is the longer of these

_Closable = TypeVar("_Closable", Stream, Link, ReplicaChannel, SharedMemory, Supervisor)


class RuntimeContext(NamedTuple):
    """What a pipeline needs from the job, apart from its programs and its data."""

    store: WeightStore
    nodes: Nodes | None
    stall_seconds: int | None = None  # None means the default, and 0 means no timeout

    def stall_timeout(self, plan: Plan | None = None) -> float:
        if self.stall_seconds is not None:
            return self.stall_seconds
        batch_seconds = plan.batch_size / plan.est_samples_per_sec if plan else 0
        return max(STALL_SECONDS, STALL_BATCHES * batch_seconds)


class Coordinator:
    """Runs compiled programs in forked processes, and updates the model and the optimizer in place.

        input workers --> stage 0 <--> stage 1 <--> stage 2

    Batches, activations and gradients go straight from process to process through shared memory, so no step
    waits for the coordinator. It sends each stage a range of steps, and receives a report on each batch.

    Example:
        with closing(Coordinator(programs, inputs, model, update, seed, runtime)) as coordinator:
            for reports in coordinator.run(range(100)):
                ...
    """

    @explain_resource_errors()
    def __init__(
        self,
        programs: Programs,
        inputs: Inputs | None,
        model: torch.nn.Module,
        update: UpdateRule | None,
        seed: int,
        runtime: RuntimeContext,
    ) -> None:
        """Without `inputs`, the caller supplies each batch through `run_batch`, and updates the weights."""
        plan, nodes = programs.plan, runtime.nodes
        self._store = store = runtime.store if plan.streams_weights else None
        _share_state(model, update, store)
        return_freed_memory()  # or every worker would inherit the freed memory
        self._inputs, self._update, self._state = inputs, update, named_state(model)
        self._gradients: dict[tuple[int, SharedTensorRef], Tensor] = {}  # mapped once, for `run_batch`
        self._model, self._addresses = model, _addresses(model)
        self._spans: dict[int, dict[str, list[Span]]] = {}  # by step and worker; few steps are timed
        self._input_error: UserError | None = None
        self._stop_flag = mmap.mmap(-1, 1)
        self._reports: list[deque[BatchReport]] = [deque() for _ in plan.stages]
        self.summaries: dict[int, StageSummary] = {}  # of the stages that are idle, by index
        with ExitStack() as stack:

            def owned(part: _Closable) -> _Closable:
                return stack.enter_context(closing(part))

            # Everything that the workers share must exist before the first fork.
            new_memory = store.new_file if store else SharedMemory
            replicas = range(plan.num_systems // plan.num_nodes)
            depth = max(INPUT_DEPTH, inputs.spec.source.prefetch_factor) if inputs else 2
            streams = [owned(Stream(depth)) for _ in range(inputs.spec.num_workers if inputs else 1)]
            self._first_stream = streams[0]
            links = [[owned(Link()) for _ in plan.stages[1:]] for _ in replicas]
            channels = []
            if plan.num_systems > 1:
                channels = [[owned(ReplicaChannel(new_memory())) for _ in replicas] for _ in plan.stages]
            self._optimizer_memories = [owned(new_memory()) for _ in plan.stages]
            self._output_memories = [] if inputs else [owned(SharedMemory()) for _ in plan.stages]
            supervisor = owned(Supervisor(runtime.stall_timeout(plan), nodes.poll if nodes else None))
            self._supervisor = supervisor
            if inputs:
                senders = [StreamSender(stream, inputs.loss_denominator) for stream in streams]
                self._input_workers = InputWorkers(supervisor, inputs.spec, senders)
            peers = nodes if plan.num_nodes > 1 else None
            node = peers.rank if peers else 0
            self._start_stages(
                StageSetup(programs, self._state, node, links, channels, store),
                StepContext(
                    update,
                    seed,
                    streams,
                    self._optimizer_memories,
                    self._stop_flag,
                    peers,
                    self._output_memories,
                ),
            )
            self.close = stack.pop_all().close

    def _start_stages(self, setup: StageSetup, context: StepContext) -> None:
        self._stages = []
        for index, stage in enumerate(setup.programs.plan.stages):
            start = partial(self._supervisor.start, threads=stage.threads, heap_bytes=stage.est_bytes)
            self._stages.append(start(f"stage {index}", partial(run_stage, index, setup, context)))
            for replica in range(1, len(setup.links)):
                start(f"stage {index} of system {replica}", partial(run_replica, index, replica, setup))
        while not self.is_idle:
            self._listen()

    @property
    def is_idle(self) -> bool:
        return len(self.summaries) == len(self._stages)

    def run(self, steps: range) -> Iterator[list[BatchReport]]:
        """Yield the stages' reports on each batch. The model and the optimizer are up to date at the end."""
        self.summaries = {}
        if self._store:
            self._store.evict()  # saving a checkpoint may have paged the weights into this process
        for stage in self._stages:
            stage.send(steps)
        remaining = len(steps) * (self._update.batches_per_step if self._update else 1)
        failure = None
        while not (self.is_idle or failure):
            try:
                self._listen()
            except OpFailed as error:
                failure = error
                self._collect_late_reports()
            while all(self._reports):
                remaining -= 1
                yield [reports.popleft() for reports in self._reports]
        if failure:
            raise failure
        writes = [write for summary in self.summaries.values() for write in summary.unfinished_writes]
        for write in sorted(writes, key=lambda write: -write.batch_in_step):
            self._state[write.name].data.copy_(unpack(write.before))
        # Input workers load ahead, so a bad batch is an error only if these steps needed it.
        if remaining and self._input_error and not self._stop_flag[0]:
            raise self._input_error

    def run_batch(
        self, key: int, wiring: Wiring, tensors: list[Tensor], number: int
    ) -> tuple[list[BatchReport], dict[str, Tensor]]:
        """Run one batch, whose `number` seeds its random ops. The gradients are valid until the next call."""
        self._first_stream.send_batch(BatchHeader(key), wiring.batch, tensors)
        (reports,) = self.run(range(number, number + 1))
        for report, memory in zip(reports, self._output_memories, strict=True):
            for place, (ref, dtype) in enumerate(report.outputs):
                if isinstance(ref, SharedTensorRef):
                    (values,) = memory.tensors([ref.slot], ref.offset)
                    report.outputs[place] = PackedTensor(values.clone(), dtype)
        gradients = {}
        for index, summary in self.summaries.items():
            for (name, _), ref in summary.exported.items():
                if (index, ref) not in self._gradients:
                    (self._gradients[index, ref],) = self._optimizer_memories[index].tensors(
                        [ref.slot], ref.offset
                    )
                gradients[name] = self._gradients[index, ref]
        return reports, gradients

    def can_rewind(self) -> bool:
        """Return whether the workers are alive and still share the model's tensors."""
        is_alive = all(worker.process.is_alive() for worker in self._supervisor.workers)
        return is_alive and _addresses(self._model) == self._addresses

    def rewind(self) -> None:
        """Go back to the start of the data, which must have ended, and reset the measurements."""
        self.summaries, self._spans = {}, {}
        for worker in (*self._input_workers.workers, *self._stages):
            worker.send(REWIND)
        while not self.is_idle:
            self._listen()

    def stop_early(self) -> None:
        self._stop_flag[0] = 1

    @property
    def timeline(self) -> Timeline | None:
        """The timed step on which the most workers have reported, and the latest if there are several."""
        if not self._spans:
            return None
        step = max(self._spans, key=lambda step: (len(self._spans[step]), step))
        names = [worker.name for worker in self._supervisor.workers]
        return Timeline(step, {name: self._spans[step][name] for name in names if name in self._spans[step]})

    def _listen(self) -> None:
        """Wait for messages from the workers, and handle them."""
        for worker, message in self._supervisor.listen():
            if isinstance(message, RouteRequest):
                assert self._inputs
                worker.send(self._inputs.route_for(message.layout))
            elif isinstance(message, Retired):
                self._input_workers.retire(worker, message)
            elif isinstance(message, BadBatch):
                self._input_error = self._input_error or message.error
            elif isinstance(message, TimedBatch):
                self._spans.setdefault(message.step, {}).setdefault(worker.name, []).extend(message.spans)
            elif isinstance(message, StageSummary):
                self._record_summary(self._stages.index(worker), message)
            else:  # a list of BatchReports
                self._reports[self._stages.index(worker)] += message

    def _collect_late_reports(self) -> None:
        """After a stage has failed, the others still have results of earlier batches to send."""
        with suppress(UserError):
            while self._inputs and self._supervisor.has_messages(LAST_REPORT_SECONDS):
                self._listen()

    def _record_summary(self, index: int, summary: StageSummary) -> None:
        self.summaries[index] = summary
        if self._update:
            memory = self._optimizer_memories[index]
            import_new_state(summary.exported, memory, self._update.optimizer, self._state)


def _share_state(model: torch.nn.Module, update: UpdateRule | None, store: WeightStore | None) -> None:
    """Move the model's and the optimizer's state to shared memory, where the stages update it in place."""
    tensors = list(named_state(model).values())
    if update:
        for state in update.optimizer.state.values():
            tensors += [value for value in state.values() if isinstance(value, Tensor)]
    attributes = [value for module in model.modules() for value in vars(module).values()]
    aliases = [value for value in attributes if isinstance(value, Tensor) and value.layout is torch.strided]
    move_to_shared_memory(tensors, aliases, store.place if store else None)


def _addresses(model: torch.nn.Module) -> dict[str, int]:
    return {name: tensor.data_ptr() for name, tensor in named_state(model).items()}
