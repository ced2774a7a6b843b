"""One stage of one system: it takes that system's share of a batch through its program."""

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
from csrun.plan.schedule import Action, backlog, schedule, share_of
from csrun.plan.wiring import Wiring
from csrun.runtime.link import Link
from csrun.runtime.local_reduce import LocalReduce, ReplicaChannel
from csrun.runtime.program import load_program, naming_damage
from csrun.runtime.stopwatch import Stopwatch
from csrun.runtime.stream import BatchHeader, Stream
from csrun.runtime.weight_store import WeightStore

MAX_LOADED = 16  # programs; each holds a few megabytes of tensors, and is quick to load again

Results = tuple[list[Tensor], dict[str, Tensor]]  # the outputs, and the gradients by their weights' names


@dataclass(frozen=True)
class StageSetup:
    """What all the stages on a node have in common."""

    folder_of: Callable[[int], Path]  # the programs with that key
    key: int  # of the programs that are loaded at the start
    plan: Plan
    state: dict[str, Tensor]
    node: int
    links: list[list[Link]]  # for each of the node's systems, those between its stages
    seats: list[list[ReplicaChannel]]  # for each stage, one in each system; none if the job has one system
    store: WeightStore | None


class _Program(NamedTuple):
    set_up: Callable[..., Any]
    wiring: Wiring
    share: range  # of the micro-batches
    actions: list[Action]  # which count them from 0


class StageRunner:
    def __init__(
        self,
        index: int,
        system: int,
        setup: StageSetup,
        coordinator: Connection,
        peers: NodeAllReduce | None = None,
    ) -> None:
        self.index, self.system, self.setup = index, system, setup
        self.watch = Stopwatch(coordinator)
        links = setup.links[system]
        self.before = links[index - 1] if index else None
        self.after = links[index] if index < len(links) else None
        self.evict: Callable[..., None] = setup.store.evict if setup.store else lambda: None
        self.crew = LocalReduce(setup.seats[index], system, peers, self.evict) if setup.seats else None
        self._stored = setup.store.new_file() if setup.store else None
        self.program = lru_cache(MAX_LOADED)(self._load)
        self.program(setup.key)

    def take_batch(self, source: Stream, header: BatchHeader) -> Results | None:
        """Only a node's first system has results."""
        before, after, key, leads = self.before, self.after, header.key, self.system == 0
        set_up, wiring, share, actions = self.program(key)
        count = len(share)
        # The last message of each list is the setup's or the finish's.
        nothing: list[list[Tensor]] = [[]] * (count + 1)
        to_after = from_after = to_before = nothing
        if before:
            near = wiring.boundaries[self.index - 1]
            before.up.claim()
            from_before = before.down_tensors(key, near, count)
            to_before = before.up_tensors(key, near, count)
        else:
            from_before = [*nothing[:count], *source.tensors(key, [wiring.batch])]
        if after:
            far = wiring.boundaries[self.index]
            after.down.claim()
            after.up.open()
            to_after, from_after = after.down_tensors(key, far, count), after.up_tensors(key, far, count)
            after.down.header = header
        self.watch.resume()
        if crew := self.crew if wiring.num_micro_batches > 1 else None:
            batch = ((), []) if before else (wiring.batch, from_before[-1])
            crew.start(header, wiring.totals[self.index], *batch)

        micro_batch, finish = set_up(
            header.seed, from_before[-1], to_after[-1], after.down.send if after else lambda: None
        )
        passes = [
            micro_batch(j, from_before[n], to_after[n], from_after[n], to_before[n])
            for n, j in enumerate(share)
        ]
        self.watch.lap("setup")
        self._take_passes(passes, actions, share)
        if crew:
            crew.add_up(self.watch)
        results = None
        if leads:
            if after and far.finish is not None:
                after.up.receive()
                self.watch.resume()
            results = finish(from_after[-1], to_before[-1])
            self.watch.lap("finish")
            if before and near.finish is not None:
                before.up.send()

        source.release()
        if after:
            after.up.release()
        return results

    def _take_passes(self, passes: list[Iterator[None]], actions: list[Action], share: range) -> None:
        """When weight gradients are taken depends on timing, but their order, and so their sum, does not."""
        before, after, most = self.before, self.after, backlog(self.index)
        watch, delayed = self.watch, deque[int]()

        def take_a_weight_gradient() -> None:
            if next(passes[delayed[0]], "ended") == "ended":
                delayed.popleft()
            else:
                watch.lap("weight gradient", share[delayed[0]])

        for backward, n in actions:
            incoming = (after and after.up) if backward else (before and before.down)
            outgoing = (before and before.up) if backward else (after and after.down)
            while len(delayed) > most or (delayed and incoming and not incoming.has_message()):
                take_a_weight_gradient()
            if incoming:
                incoming.receive()
                watch.resume()
            next(passes[n])
            watch.lap("backward" if backward else "forward", share[n])
            if outgoing:
                outgoing.send()
            if backward:
                delayed.append(n)
            elif self.setup.plan.mode != "train":
                passes[n] = iter(())  # frees its tensors
        while delayed:
            take_a_weight_gradient()

    def _load(self, key: int) -> _Program:
        setup, plan = self.setup, self.setup.plan
        with naming_damage(folder := setup.folder_of(key)):
            wiring = Wiring.read(folder)
            given = self.crew.seat.totals.tensors(wiring.totals[self.index]) if self.crew else []
            given += self._stored.tensors(wiring.stored) if self._stored else []
            share = range(1)  # every node does all of a batch that is not split
            if wiring.num_micro_batches > 1:
                system = setup.node * len(setup.links) + self.system
                share = share_of(system, plan.num_systems, wiring.num_micro_batches)
            return _Program(
                load_program(folder, self.index, setup.state, given, self.evict),
                wiring,
                share,
                schedule(self.index, plan.num_stages, len(share), training=plan.mode == "train"),
            )
