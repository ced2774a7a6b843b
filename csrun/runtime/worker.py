"""A stage's process. In a node's first system it leads: it follows the steps, and updates its weights.

In the other systems it only helps with the batches that it is handed.
"""

import itertools
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from csrun.data.batch_source import derive_seed
from csrun.distributed.allreduce import NodeAllReduce
from csrun.distributed.nodes import Nodes
from csrun.optim.update_rule import UpdateRule
from csrun.results.timeline import INPUT, WAIT
from csrun.runtime.inputs import REWIND
from csrun.runtime.link import sum_over_stages
from csrun.runtime.messages import BatchReport, StageSummary, pack
from csrun.runtime.program import naming_the_models_line, open_library
from csrun.runtime.shared_memory import SharedMemory
from csrun.runtime.stage import StageRunner, StageSetup
from csrun.runtime.stream import DRAIN, END, REWOUND, BatchHeader, Stream
from csrun.runtime.updater import Updater
from csrun.system.heap import return_freed_memory

REPORT_SECONDS = 0.05  # results go to the coordinator in bundles, so that it does not wake for every step


@dataclass(frozen=True)
class StepContext:
    """What only the leading stages need."""

    update: UpdateRule | None
    seed: int
    inputs: list[Stream]
    optimizer_memories: list[SharedMemory]  # by stage
    stopping: Any  # a shared byte
    nodes: Nodes | None  # if the plan has several


def run_helper(index: int, system: int, setup: StageSetup, coordinator: Connection) -> None:
    with naming_the_models_line(index), torch.no_grad():
        stage, orders = StageRunner(index, system, setup, coordinator), setup.seats[index][system].orders
        while True:
            asked = time.monotonic()
            header = orders.next_header()  # also says that the leader has updated the weights
            if stage.before:
                orders.release()
                stage.before.down.next_header()
            stage.watch.begin(header.timed_step, WAIT, asked)
            stage.take_batch(stage.before.down if stage.before else orders, header)
            stage.watch.end()


def run_leader(index: int, setup: StageSetup, lead: StepContext, coordinator: Connection) -> None:
    with naming_the_models_line(index), torch.no_grad():
        _Leader(index, setup, lead, coordinator).serve()


class _Leader:
    def __init__(self, index: int, setup: StageSetup, lead: StepContext, coordinator: Connection) -> None:
        peers = NodeAllReduce(lead.nodes, index, coordinator) if lead.nodes else None
        self.stage, self.lead, self.coordinator = (
            StageRunner(index, 0, setup, coordinator, peers),
            lead,
            coordinator,
        )
        self.steps_begun = 0
        self.waited_before = (0.0, 0.0)  # the data was last rewound
        self.before, self.after = self.stage.before, self.stage.after
        self.peers = None if self.before else peers  # the first stages keep the nodes in step
        self.sources = itertools.cycle([self.before.down] if self.before else lead.inputs)
        self.sharing = self.stage.program(setup.key).wiring.sharing
        self.updater: Updater | None = None
        if lead.update:
            library = open_library(setup.folder_of(setup.key))
            memory = lead.optimizer_memories[index]
            self.updater = Updater(
                lead.update, setup.state, library, memory, self._sum_over_stages, setup.store
            )

    def serve(self) -> None:
        coordinator, elapsed = self.coordinator, 0.0
        while True:
            coordinator.send(self._idle(elapsed))
            if (steps := coordinator.recv()) == REWIND:
                self._rewind()
                elapsed = 0.0
                continue
            start = sent = time.perf_counter()
            reports = []
            for report in self._run(steps):
                reports.append(report)
                if time.perf_counter() - sent > REPORT_SECONDS:
                    coordinator.send(reports)
                    reports, sent = [], time.perf_counter()
            coordinator.send(reports)
            elapsed += time.perf_counter() - start
            if not self.updater:  # training needs the memory until the next evaluation
                self.stage.evict()
                return_freed_memory()

    def _rewind(self) -> None:
        """The input workers start on the data again, and the measurements from zero."""
        if not self.before:
            for stream in self.lead.inputs:
                while stream.next_header().key != REWOUND:
                    stream.release()
                stream.release()
            self.sources = itertools.cycle(self.lead.inputs)
        self.steps_begun, self.waited_before = 0, self._waits()

    def _run(self, steps: range) -> Iterator[BatchReport]:
        """The first stage decides where the steps end, and tells the others."""
        lead, stage, peers = self.lead, self.stage, self.peers
        per_step = lead.update.batches_per_step if lead.update else 1
        if peers:  # so that neither an unseeded constructor nor rounding can let the nodes drift apart
            for tensor in stage.setup.state.values():
                peers.copy_from_first_node(tensor)
                stage.evict()
        for number in itertools.count():
            step, within = steps.start + number // per_step, number % per_step
            if not self.before and not within and (step >= steps.stop or self._is_stopping()):
                break
            asked = time.monotonic()
            if (source := self._next_source()) is None:
                break
            self.steps_begun += not within
            is_timed = self.steps_begun.bit_count() == 1  # ever more seldom, so that it costs nothing
            seed = derive_seed(lead.seed, step, within)
            header = BatchHeader(*source.header[:5], seed, (step + 1) * is_timed)
            stage.watch.begin(header.timed_step, WAIT if self.before else INPUT, asked)
            if peers:
                batch = stage.program(header.key).wiring.batch
                peers.check_batch(header.key, source.tensors(header.key, [batch])[0])
            outputs, gradients = stage.take_batch(source, header) or ([], {})
            norms = None
            if self.updater:
                norms = self.updater.take(gradients, step, within)
                stage.watch.lap("update")
            stage.watch.end()
            del gradients
            yield BatchReport(header, list(map(pack, outputs)), norms, time.perf_counter())
        if self.after:
            self.after.down.signal(END)

    def _is_stopping(self) -> bool:
        stopping = self.lead.stopping[0]
        return bool(self.peers.first_nodes(stopping) if self.peers else stopping)

    def _next_source(self) -> Stream | None:
        """The stream that holds the next batch, if there is one."""
        source = next(self.sources)
        key = source.next_header().key
        if key in (END, DRAIN):
            source.release()
        if key == END:
            return None
        if key == DRAIN:
            self._drain()
            return self._next_source()
        # A program's messages keep its own stages from racing for the model's state, but not another's.
        if not self.before and (sharing := self.stage.program(key).wiring.sharing) != self.sharing:
            self._drain()
            self.sharing = sharing
        return source

    def _drain(self) -> None:
        """Wait until every stage has ended the batches so far."""
        if self.after:
            self.after.down.signal(DRAIN)
        self._sum_over_stages(0.0)

    def _sum_over_stages(self, own: float) -> float:
        self.stage.watch.lap("update")  # of which this is a part, if the batch is timed
        total = sum_over_stages(own, self.before, self.after)
        self.stage.watch.resume()
        return total

    def _waits(self) -> tuple[float, float]:
        """Seconds in all, and those for input."""
        stage = self.stage
        for_input = sum(stream.waited for stream in self.lead.inputs)
        waiting = for_input + sum(link.down.waited + link.up.waited for link in stage.setup.links[0])
        waiting += stage.crew.waited if stage.crew else 0.0
        return waiting, for_input

    def _idle(self, elapsed: float) -> StageSummary:
        waiting, for_input = (now - then for now, then in zip(self._waits(), self.waited_before, strict=True))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        state = self.updater.share_state() if self.updater else {}
        return StageSummary(state, elapsed - waiting, waiting, for_input, peak)
