"""Reads the first few batches ahead of a run, as examples for the compiler."""

import itertools
import threading
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from torch import Tensor

from csrun.data.batch_layout import Layout, PackedTensor, pack, take_apart, unpack
from csrun.data.batch_source import BatchSource, Position
from csrun.system.supervisor import Supervisor, explain_resource_errors

MAX_BATCHES, MAX_SECONDS, MAX_BATCH_BYTES = 12, 0.5, 2**24


class FirstBatches(NamedTuple):
    layout: Layout  # of the first batch
    tensors: list[list[Tensor]]  # of each batch that has this layout; empty if the batches are large
    shapes_vary: bool


def first_batches(source: BatchSource, stall_seconds: float) -> FirstBatches:
    """Read the batches in a child process, so that the loader's state and open files stay as they are."""
    with explain_resource_errors(), closing(Supervisor(stall_seconds)) as supervisor:
        supervisor.start("input worker 0", partial(_send_first_batches, source))
        _, (layout, packed, shapes_vary) = next(supervisor.listen())
    return FirstBatches(layout, [list(map(unpack, batch)) for batch in packed], shapes_vary)


def _send_first_batches(source: BatchSource, parent: Connection) -> None:
    batches = (take_apart(batch) for _, batch in source.read(Position()))
    layout, first = next(batches)
    packed, layouts = [], {layout}
    if sum(tensor.nbytes for tensor in first) <= MAX_BATCH_BYTES:
        with suppress(TypeError, RuntimeError):  # NumPy cannot hold every kind of tensor
            packed.append(_pack_copies(first))

    def read_more() -> None:
        with suppress(Exception):  # the run itself reports a bad batch, when it gets there
            for other_layout, tensors in itertools.islice(batches, MAX_BATCHES - 1):
                layouts.add(other_layout)
                if other_layout == layout:
                    packed.append(_pack_copies(tensors))

    # More examples help only with tokens or masks, where the amount of work depends on the values.
    has_tokens = any(tensor.dim() > 1 and not tensor.is_floating_point() for tensor in first)
    if packed and has_tokens and source.is_indexed:
        reader = threading.Thread(target=read_more, daemon=True)
        reader.start()
        reader.join(MAX_SECONDS)
    parent.send((layout, list(packed), len(layouts) > 2))  # a second layout may be just a short last batch


def _pack_copies(tensors: list[Tensor]) -> list[PackedTensor]:
    return [pack(tensor.detach().clone()) for tensor in tensors]
