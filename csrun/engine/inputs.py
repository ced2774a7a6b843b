"""Input workers: each loads its share of the batches into a stream to the first stage."""

import itertools
from contextlib import closing
from multiprocessing.connection import Connection
from typing import NamedTuple

from csrun.engine.processes import Failure, Supervisor, naming_shortages
from csrun.engine.stalls import note_progress
from csrun.engine.stream import END, Header, Stream
from csrun.errors import UserError
from csrun.plan.wiring import Wiring
from csrun.state.batch_layout import Layout, take_apart, without_numbers
from csrun.state.batches import BatchSource, Position


class NewLayout(NamedTuple):
    """Asks the chief for programs. The answer is a Route or a Failure."""

    layout: Layout


class Route(NamedTuple):
    key: int
    layout: int
    wiring: Wiring
    reads_numbers: bool  # if the model reads none of the batch's Python numbers, they need not match


class BadBatch(NamedTuple):
    """Matters only if the stages get that far, so that they first finish the batches before it."""

    text: str


def first_layout(source: BatchSource, stall_seconds: float) -> Layout:
    """Read in a process of its own, which leaves the loader's state and open files as they were."""

    def peek(chief: Connection) -> None:
        _, batch = next(source.read(Position()))
        chief.send(NewLayout(take_apart(batch)[0]))

    with naming_shortages(), closing(Supervisor(stall_seconds)) as supervisor:
        supervisor.start("input worker 0", peek)
        _, message = next(supervisor.listen())
    return message.layout


def feed(
    source: BatchSource,
    start: Position,
    limit: int | None,
    share: int,
    shares: int,
    stream: Stream,
    chief: Connection,
) -> None:
    routes: dict[Layout, Route] = {}
    count = None if limit is None else len(range(share, limit, shares))
    try:
        for position, batch in itertools.islice(source.read(start, share, shares, note_progress), count):
            note_progress()
            layout, tensors = take_apart(batch)
            route = routes.get(layout) or routes.get(without_numbers(layout))
            if route is None:
                chief.send(NewLayout(layout))
                if isinstance(route := chief.recv(), Failure):
                    raise UserError(route.text)
                routes[layout if route.reads_numbers else without_numbers(layout)] = route
            stream.claim()
            for place, tensor in zip(
                stream.tensors(route.key, [route.wiring.batch])[0], tensors, strict=True
            ):
                place.copy_(tensor.detach() if tensor.requires_grad else tensor)
            stream.header = Header(route.key, route.layout, position.epoch, position.batch)
            stream.send()
    except Exception as error:
        chief.send(BadBatch(Failure.of(f"input worker {share}", error).text))
    while True:
        stream.signal(END)
