"""Input workers: each loads its share of the batches into a stream to the first stage."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from torch import Tensor

from csrun.data.batch_layout import Layout, take_apart, without_numbers
from csrun.data.batch_source import BatchSource, Position
from csrun.errors import UserError
from csrun.plan.wiring import Wiring
from csrun.runtime.messages import pack, unpack
from csrun.runtime.stalls import note_progress
from csrun.runtime.stream import END, REWOUND, BatchHeader, Stream
from csrun.runtime.supervisor import Failure, Supervisor, naming_shortages

SAMPLE_BATCHES, SAMPLE_SECONDS, MAX_SAMPLE_BYTES = 12, 0.5, 2**24
MAX_ROUTES = 512  # that a worker remembers
REWIND = "rewind"  # from the coordinator, once the data has ended


class NewLayout(NamedTuple):
    """Asks the coordinator for programs. The answer is a Route or a Failure."""

    layout: Layout


class Route(NamedTuple):
    key: int
    number: int  # new in each answer, from 1
    wiring: Wiring
    layout: Layout  # without the batch's Python numbers if the model reads none of them


class BadBatch(NamedTuple):
    """Matters only if the stages get that far, so that they first finish the batches before it."""

    text: str


class FirstBatches(NamedTuple):
    layout: Layout  # of the very first
    tensors: list[list[Tensor]]  # of a few that have this layout, if they are small
    shapes_vary: bool  # among those few


def first_batches(source: BatchSource, stall_seconds: float) -> FirstBatches:
    """Read in a process of its own, which leaves the loader's state and open files as they were."""

    def peek(coordinator: Connection) -> None:
        batches = (take_apart(batch) for _, batch in source.read(Position()))
        layout, first = next(batches)
        # Only batches of tokens or masks differ in how much work they take.
        has_tokens = any(tensor.dim() > 1 and not tensor.is_floating_point() for tensor in first)
        packed, layouts = [], {layout}
        if sum(tensor.nbytes for tensor in first) <= MAX_SAMPLE_BYTES:
            with suppress(TypeError, RuntimeError):  # a tensor that NumPy cannot hold
                packed.append(_packed(first))

        def read_on() -> None:
            with suppress(Exception):  # it is for the run to report a bad batch, when it gets there
                for other, tensors in itertools.islice(batches, SAMPLE_BATCHES - 1):
                    layouts.add(other)
                    if other == layout:
                        packed.append(_packed(tensors))

        if packed and has_tokens and source.is_indexed:
            reader = threading.Thread(target=read_on, daemon=True)
            reader.start()
            reader.join(SAMPLE_SECONDS)
        coordinator.send((layout, list(packed), len(layouts) > 2))  # a second may be the short last batch

    with naming_shortages(), closing(Supervisor(stall_seconds)) as supervisor:
        supervisor.start("input worker 0", peek)
        _, (layout, packed, shapes_vary) = next(supervisor.listen())
    return FirstBatches(layout, [list(map(unpack, batch)) for batch in packed], shapes_vary)


def _packed(tensors: list[Tensor]) -> list[Any]:
    return [pack(tensor.detach().clone()) for tensor in tensors]


def feed(
    source: BatchSource,
    start: Position,
    limit: int | None,
    share: int,
    shares: int,
    stream: Stream,
    coordinator: Connection,
) -> None:
    routes: OrderedDict[Layout, Route] = OrderedDict()  # the least recently used first
    count = None if limit is None else len(range(share, limit, shares))
    while True:
        try:
            batches = itertools.islice(source.read(start, share, shares, note_progress), count)
            _send_batches(batches, routes, stream, coordinator)
        except Exception as error:
            coordinator.send(BadBatch(Failure.of(f"input worker {share}", error).text))
        while not coordinator.poll():
            stream.signal(END)
        coordinator.recv()  # REWIND
        stream.signal(REWOUND)


def _send_batches(
    batches: Iterator[tuple[Position, Any]],
    routes: OrderedDict[Layout, Route],
    stream: Stream,
    coordinator: Connection,
) -> None:
    for position, batch in batches:
        note_progress()
        layout, tensors = take_apart(batch)
        route = routes.get(layout) or routes.get(without_numbers(layout))
        if route is None:
            coordinator.send(NewLayout(layout))
            if isinstance(route := coordinator.recv(), Failure):
                raise UserError(route.text)
            routes[route.layout] = route
        routes.move_to_end(route.layout)
        # The news travels with this batch, so the coordinator has the results of all earlier ones by then.
        dropped = routes.popitem(last=False)[1].number if len(routes) > MAX_ROUTES else 0
        stream.claim()
        for place, tensor in zip(stream.tensors(route.key, [route.wiring.batch])[0], tensors, strict=True):
            place.copy_(tensor.detach() if tensor.requires_grad else tensor)
        stream.header = BatchHeader(route.key, route.number, dropped, position.epoch, position.batch)
        stream.send()
