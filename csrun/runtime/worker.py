"""The main loop of a stage's process.

A stage has one process for each data-parallel replica (a "system" to users). On each node, replica 0 is a
`StageWorker`: it counts the steps, updates the weights and reports to the coordinator. The other replicas
only run their shard of each batch's micro-batches.
"""

import itertools
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass
from mmap import mmap
from multiprocessing.connection import Connection

import torch

from csrun.data.batch_layout import PackedTensor, pack
from csrun.data.batch_source import derive_seed
from csrun.distributed.allreduce import NodeAllReduce
from csrun.distributed.nodes import Nodes
from csrun.optim.update_rule import UpdateRule
from csrun.results.timeline import INPUT, WAIT
from csrun.runtime.inputs import REWIND
from csrun.runtime.program import explain_model_errors, open_library
from csrun.runtime.reports import BatchReport, StageSummary, StateWrite
from csrun.runtime.shared_memory import SharedMemory, bytes_behind
from csrun.runtime.stage import StageRunner, StageSetup
from csrun.runtime.stream import DRAIN, END, REWOUND, SKIP, Semaphore, Stream, sum_over_stages
from csrun.runtime.updater import GradientExporter, Updater, share
from csrun.system import stalls
from csrun.system.heap import return_freed_memory

REPORT_SECONDS = 0.05  # reports are sent in bundles, so that the coordinator does not wake for every step
PIPE_BYTES = 2**16


@dataclass(frozen=True)
class StepContext:
    """What a `StageWorker` needs in addition to the `StageSetup` that all replicas have."""

    update: UpdateRule | None  # None in evaluation
    seed: int
    inputs: list[Stream]  # one from each input worker
    optimizer_memories: list[SharedMemory]  # one for each stage
    stop_flag: mmap  # one byte, which the coordinator sets to end the steps early
    nodes: Nodes | None  # None if the plan has one node
    # One for each stage in lockstep, where the coordinator sends each batch and takes the gradients.
    output_memories: list[SharedMemory]


def run_stage(index: int, setup: StageSetup, context: StepContext, coordinator: Connection) -> None:
    """The main function of replica 0."""
    with explain_model_errors(index), torch.no_grad():
        StageWorker(index, setup, context, coordinator).serve()


def run_replica(index: int, replica: int, setup: StageSetup, coordinator: Connection) -> None:
    """The main function of the other replicas."""
    with explain_model_errors(index), torch.no_grad():
        stage = StageRunner(index, replica, setup, coordinator)
        from_parent = setup.channels[index][replica].batches
        while True:
            wait_start = time.monotonic()
            source = from_parent
            header = from_parent.next_header()  # it arrives only after replica 0 has updated the weights
            if stage.previous_link:  # the tensors come from this replica's previous stage
                from_parent.end_read()
                source = stage.previous_link.forward
                source.next_header()
            stage.stopwatch.begin(header.timed_step, WAIT, wait_start)
            stage.run_batch(source, header)
            stage.stopwatch.end()


class StageWorker:
    """Runs the steps that the coordinator asks for on one stage.

    The first stage reads the input workers' streams in turn, and decides where the steps end. Each later
    stage runs whatever the previous stage sends, until it gets the marker END.
    """

    def __init__(self, index: int, setup: StageSetup, context: StepContext, coordinator: Connection) -> None:
        self._context, self._coordinator = context, coordinator
        peers = NodeAllReduce(context.nodes, index) if context.nodes else None
        self.stage = stage = StageRunner(index, 0, setup, coordinator, peers)
        self._is_first = index == 0
        self._peers = peers if self._is_first else None  # the first stages keep the nodes in step
        sources = [stage.previous_link.forward] if stage.previous_link else context.inputs
        self._sources = itertools.cycle(sources)
        self._state_sharing = stage.program(setup.programs.key).wiring.sharing
        self._unsent: list[BatchReport] = []
        Semaphore.on_long_wait = self._send_reports  # the stage that we wait for may have failed
        self._steps_begun = 0
        self._writes: dict[str, StateWrite] = {}  # of the step under way
        self._elapsed = 0.0
        self._waits_at_rewind = (0.0, 0.0)
        self._updater: Updater | GradientExporter | None = None
        if context.output_memories:
            self._updater = GradientExporter(context.optimizer_memories[index])
        elif rule := context.update:
            library = open_library(setup.programs.folder_of(setup.programs.key))
            memory = context.optimizer_memories[index]
            self._updater = Updater(rule, setup.state, library, memory, self._sum_over_stages, setup.store)

    def serve(self) -> None:
        """Handle the coordinator's requests for ever. A request is a range of steps, or REWIND."""
        while True:
            self._coordinator.send(self._summary())
            with stalls.waiting():
                request = self._coordinator.recv()
            if request == REWIND:
                self._rewind()
            else:
                self._run_and_report(request)

    def _run_and_report(self, steps: range) -> None:
        start = self._last_sent = time.perf_counter()
        try:
            for report in self._run_steps(steps):
                self._unsent.append(report)
                if time.perf_counter() - self._last_sent > REPORT_SECONDS:
                    self._send_reports()
        finally:
            self._send_reports()
        self._elapsed += time.perf_counter() - start
        if not self._updater:  # an evaluation is over, and training needs the memory until the next one
            self.stage.evict()
            return_freed_memory()

    def _send_reports(self) -> None:
        if self._unsent:
            self._coordinator.send(self._unsent)
            self._unsent, self._last_sent = [], time.perf_counter()

    def _run_steps(self, steps: range) -> Iterator[BatchReport]:
        batches_per_step = self._context.update.batches_per_step if self._context.update else 1
        if self._peers:  # otherwise an unseeded constructor, or rounding, could let the nodes drift apart
            for tensor in self.stage.setup.state.values():
                self._peers.broadcast(bytes_behind(tensor))
                self.stage.evict()
        for count in itertools.count():
            step, batch_in_step = steps.start + count // batches_per_step, count % batches_per_step
            if self._is_first and batch_in_step == 0 and (step >= steps.stop or self._is_stop_requested()):
                break
            wait_start = time.monotonic()
            source = self._wait_for_batch()
            if source is None:
                break
            yield self._run_batch(source, step, batch_in_step, wait_start)
        if self.stage.next_link:
            self.stage.next_link.forward.send_marker(END)

    def _wait_for_batch(self) -> Stream | None:
        """Return the stream that holds the next batch, or None if there are no more batches."""
        source = next(self._sources)
        key = source.next_header().key
        if key in (END, DRAIN, SKIP):
            source.end_read()
        if key == END:
            return None
        if key == DRAIN:
            self._drain()
        if key in (DRAIN, SKIP):
            return self._wait_for_batch()
        # The messages between stages order their accesses to weights and buffers, but only among programs
        # in which the same stages read and write them. A switch to other programs needs an empty pipeline.
        if self._is_first and (sharing := self.stage.program(key).wiring.sharing) != self._state_sharing:
            self._drain()
            self._state_sharing = sharing
        return source

    def _run_batch(self, source: Stream, step: int, batch_in_step: int, wait_start: float) -> BatchReport:
        """Run the batch forward and backward, and update the weights if it is the last of its step."""
        stage = self.stage
        if batch_in_step == 0:
            self._steps_begun += 1
        is_timed = self._steps_begun.bit_count() == 1  # only steps 1, 2, 4, 8, ..., so timing costs nothing
        seed = derive_seed(self._context.seed, step, batch_in_step)
        header = source.header._replace(seed=seed, timed_step=step + 1 if is_timed else 0)
        stage.stopwatch.begin(header.timed_step, INPUT if self._is_first else WAIT, wait_start)
        if self._peers:
            (batch,) = source.tensors(header.key, [stage.program(header.key).wiring.batch])
            self._peers.check_batch(header.key, map(bytes_behind, batch))
        self._note_writes(header.key, batch_in_step)
        outputs, gradients = stage.run_batch(source, header)
        squared_norms = None
        if self._updater:
            squared_norms = self._updater.apply(gradients, step, batch_in_step, header.loss_denominator)
            stage.stopwatch.lap("update")
        stage.stopwatch.end()
        non_finite = self._updater.non_finite_gradient if isinstance(self._updater, Updater) else None
        return BatchReport(header, self._exported(outputs), squared_norms, time.perf_counter(), non_finite)

    def _exported(self, outputs: list[torch.Tensor]) -> list[PackedTensor]:
        """In lockstep, large outputs such as logits go through shared memory, and not through the pipe."""
        if not self._context.output_memories:
            return list(map(pack, outputs))
        memory = self._context.output_memories[self.stage.index]
        memory.used = 0
        return [
            PackedTensor(share(output, memory), output.dtype) if output.nbytes > PIPE_BYTES else pack(output)
            for output in outputs
        ]

    def _note_writes(self, key: int, batch_in_step: int) -> None:
        """Keep what this batch overwrites, since another executor may have to repeat the step."""
        update, stage = self._context.update, self.stage
        if not update or batch_in_step + 1 == update.batches_per_step:
            self._writes = {}
            return
        for name in set(stage.program(key).wiring.writes[stage.index]) - self._writes.keys():
            self._writes[name] = StateWrite(name, batch_in_step, pack(stage.setup.state[name].clone()))

    def _is_stop_requested(self) -> bool:
        """On several nodes, node 0's flag decides for all."""
        flag = self._context.stop_flag[0]
        return bool(self._peers.broadcast_number(flag) if self._peers else flag)

    def _drain(self) -> None:
        """Wait until every stage has finished the batches so far."""
        if self.stage.next_link:
            self.stage.next_link.forward.send_marker(DRAIN)
        self._sum_over_stages(0.0)  # serves as a barrier

    def _sum_over_stages(self, number: float) -> float:
        self.stage.stopwatch.lap("update")  # in a timed batch, only gradient clipping calls this
        total = sum_over_stages(number, self.stage.previous_link, self.stage.next_link)
        self.stage.stopwatch.skip_wait()
        return total

    def _rewind(self) -> None:
        """Skip to where the input workers started the data again, and reset the measurements."""
        if self._is_first:
            for stream in self._context.inputs:
                while stream.next_header().key != REWOUND:
                    stream.end_read()
                stream.end_read()
            self._sources = itertools.cycle(self._context.inputs)
        self._steps_begun, self._elapsed, self._waits_at_rewind = 0, 0.0, self._waits()

    def _waits(self) -> tuple[float, float]:
        """Return the seconds that this process has waited in all, and the part spent waiting for input."""
        for_input = sum(stream.waited for stream in self._context.inputs)
        for_stages = sum(link.forward.waited + link.backward.waited for link in self.stage.setup.links[0])
        for_replicas = self.stage.reducer.waited if self.stage.reducer else 0.0
        return for_input + for_stages + for_replicas, for_input

    def _summary(self) -> StageSummary:
        waited, for_input = (a - b for a, b in zip(self._waits(), self._waits_at_rewind, strict=True))
        peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        new_state = self._updater.export_new_state() if self._updater else {}
        return StageSummary(
            new_state, self._elapsed - waited, waited, for_input, peak_memory, [*self._writes.values()]
        )
