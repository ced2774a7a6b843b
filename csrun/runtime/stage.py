"""Runs one batch through one stage's program, in the 1F1B schedule.

The program only computes. All waiting for the neighbouring stages happens here. A batch has three parts:
the setup, the forward and backward passes of each micro-batch, and the finish, which turns the sums over the
micro-batches into the outputs and the gradients.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from csrun.distributed.allreduce import NodeAllReduce
from csrun.plan.plan import Plan
from csrun.plan.schedule import Action, backlog, micro_batches_of, schedule
from csrun.plan.wiring import Wiring
from csrun.runtime.local_reduce import LocalReduce, ReplicaChannel
from csrun.runtime.program import explain_load_errors, load_program
from csrun.runtime.reports import Stopwatch
from csrun.runtime.stream import BatchHeader, Link, Stream
from csrun.runtime.weight_store import WeightStore

MAX_LOADED = 16  # programs; each holds a few megabytes of tensors, and is quick to load again

Results = tuple[list[Tensor], dict[str, Tensor]]  # the outputs, and the gradients by their weights' names


class Programs(NamedTuple):
    """What the compiler provides. The programs for one batch layout, one for each stage, share a key."""

    folder_of: Callable[[int], Path]  # finds the programs that have a given key
    plan: Plan
    key: int  # of the programs for the first batch


@dataclass(frozen=True)
class StageSetup:
    """What all the stage processes on a node have in common."""

    programs: Programs
    state: dict[str, Tensor]  # the model's weights and buffers
    node: int
    links: list[list[Link]]  # links[replica][i] joins stage i to stage i + 1
    channels: list[list[ReplicaChannel]]  # channels[stage][replica]; empty if the job has one replica
    store: WeightStore | None  # None unless the plan streams its weights


class _LoadedProgram(NamedTuple):
    set_up: Callable[..., Any]  # see compiler/codegen/emit.py
    wiring: Wiring
    shard: range  # the micro-batches that this replica runs
    actions: list[Action]  # their `micro_batch` is an index into `shard`


class _Messages(NamedTuple):
    """A batch's tensors in the streams. Each list has a message for every micro-batch, and then one more:
    the setup's in the forward direction, and the finish's in the backward direction."""

    forward_in: list[list[Tensor]]
    forward_out: list[list[Tensor]]
    backward_in: list[list[Tensor]]
    backward_out: list[list[Tensor]]


class StageRunner:
    """One replica of one stage, with its programs and its links to the neighbouring stages."""

    def __init__(
        self,
        index: int,
        replica: int,
        setup: StageSetup,
        coordinator: Connection,
        peers: NodeAllReduce | None = None,
    ) -> None:
        self.index, self.replica, self.setup = index, replica, setup
        self.stopwatch = Stopwatch(coordinator)
        links = setup.links[replica]
        self.previous_link = links[index - 1] if index else None
        self.next_link = links[index] if index < len(links) else None
        self.evict: Callable[..., None] = setup.store.evict if setup.store else lambda: None
        self.reducer = None
        if setup.channels:
            self.reducer = LocalReduce(setup.channels[index], replica, peers, self.evict)
        self._store_file = setup.store.new_file() if setup.store else None
        self.program = lru_cache(MAX_LOADED)(self._load)
        self.program(setup.programs.key)

    def run_batch(self, source: Stream, header: BatchHeader) -> Results:
        """Run the batch that has just arrived in `source`. Only replica 0 returns outputs and gradients."""
        program = self.program(header.key)
        wiring = program.wiring
        messages = self._begin_messages(source, header, program)
        forward_in, forward_out, backward_in, backward_out = messages
        self.stopwatch.skip_wait()
        reducer = self.reducer if wiring.num_micro_batches > 1 else None
        if reducer and self.previous_link:
            reducer.start(header, wiring.totals[self.index])
        elif reducer:
            reducer.start(header, wiring.totals[self.index], wiring.batch, forward_in[-1])

        send_setup = self.next_link.forward.send if self.next_link else lambda: None
        micro_batch, finish = program.set_up(header.seed, forward_in[-1], forward_out[-1], send_setup)
        passes = [
            micro_batch(number, forward_in[i], forward_out[i], backward_in[i], backward_out[i])
            for i, number in enumerate(program.shard)
        ]
        self.stopwatch.lap("setup")
        self._run_schedule(passes, program)
        if reducer:
            reducer.reduce(self.stopwatch)
        results = self._finish(finish, messages, wiring) if self.replica == 0 else ([], {})

        source.end_read()
        if self.next_link:
            self.next_link.backward.end_read()
        return results

    def _begin_messages(self, source: Stream, header: BatchHeader, program: _LoadedProgram) -> _Messages:
        """Move every stream to this batch's buffer, and return the tensors there."""
        key, wiring, count = header.key, program.wiring, len(program.shard)
        empty: list[list[Tensor]] = [[]] * (count + 1)
        forward_out = backward_in = backward_out = empty
        if link := self.previous_link:
            boundary = wiring.boundaries[self.index - 1]
            link.backward.begin_write()
            forward_in = link.forward_tensors(key, boundary, count)
            backward_out = link.backward_tensors(key, boundary, count)
        else:  # the first stage's setup message is the batch itself
            forward_in = empty[:count] + source.tensors(key, [wiring.batch])
        if link := self.next_link:
            boundary = wiring.boundaries[self.index]
            link.forward.begin_write()
            link.forward.header = header
            link.backward.begin_read()
            forward_out = link.forward_tensors(key, boundary, count)
            backward_in = link.backward_tensors(key, boundary, count)
        return _Messages(forward_in, forward_out, backward_in, backward_out)

    def _run_schedule(self, passes: list[Iterator[None]], program: _LoadedProgram) -> None:
        """Run the micro-batches. Each of `passes` is a generator that pauses after its forward pass, after
        its backward pass, and after each weight gradient.

        No other stage needs the weight gradients, so they are delayed until this stage would otherwise wait.
        Timing decides when they run but not their order, so their sum is deterministic.
        """
        stopwatch, max_delayed = self.stopwatch, backlog(self.index)
        delayed = deque[int]()  # the micro-batches that still have weight gradients to compute

        def run_one_weight_gradient() -> None:
            if next(passes[delayed[0]], "done") == "done":
                delayed.popleft()
            else:
                stopwatch.lap("weight gradient", program.shard[delayed[0]])

        for is_backward, i in program.actions:
            incoming, outgoing = self._streams(is_backward)
            while len(delayed) > max_delayed or (delayed and incoming and not incoming.has_message()):
                run_one_weight_gradient()
            if incoming:
                incoming.receive()
                stopwatch.skip_wait()
            next(passes[i])
            stopwatch.lap("backward" if is_backward else "forward", program.shard[i])
            if outgoing:
                outgoing.send()
            if is_backward:
                delayed.append(i)
            elif self.setup.programs.plan.mode != "train":
                passes[i] = iter(())  # frees the micro-batch's tensors
        while delayed:
            run_one_weight_gradient()

    def _streams(self, is_backward: bool) -> tuple[Stream | None, Stream | None]:
        """Return the stream that a pass receives from, and the stream that it sends to."""
        before, after = self.previous_link, self.next_link
        if is_backward:
            return after.backward if after else None, before.backward if before else None
        return before.forward if before else None, after.forward if after else None

    def _finish(self, finish: Callable[..., Results], messages: _Messages, wiring: Wiring) -> Results:
        """Run the finish. Its messages carry sums from later stages, such as a tied weight's gradient."""
        if self.next_link and wiring.boundaries[self.index].finish is not None:
            self.next_link.backward.receive()
            self.stopwatch.skip_wait()
        results = finish(messages.backward_in[-1], messages.backward_out[-1])
        self.stopwatch.lap("finish")
        if self.previous_link and wiring.boundaries[self.index - 1].finish is not None:
            self.previous_link.backward.send()
        return results

    def _load(self, key: int) -> _LoadedProgram:
        setup, plan, folder = self.setup, self.setup.programs.plan, self.setup.programs.folder_of(key)
        with explain_load_errors(folder):
            wiring = Wiring.read(folder)
            preallocated = []
            if self.reducer:
                preallocated += self.reducer.channel.totals.tensors(wiring.totals[self.index])
            if self._store_file:
                preallocated += self._store_file.tensors(wiring.stored)
            shard = range(1)  # a batch that is not split runs whole on every node
            if wiring.num_micro_batches > 1:
                global_replica = setup.node * len(setup.links) + self.replica
                shard = micro_batches_of(global_replica, plan.num_systems, wiring.num_micro_batches)
            return _LoadedProgram(
                load_program(folder, self.index, setup.state, preallocated, self.evict),
                wiring,
                shard,
                schedule(self.index, plan.num_stages, len(shard), training=plan.mode == "train"),
            )
