"""Batches for the plain executor, loaded by as many processes as the loader asks for.

A DataLoader's own workers would need /dev/shm and threads, and a SIGTERM to the job would end them in
mid-step. These hand batches over through pipes and end only when they are closed.
"""

import itertools
import multiprocessing
import pickle
import signal
import traceback
from collections.abc import Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from csrun.data.batch_source import BatchSource, Position
from csrun.errors import UserError
from csrun.system import interrupts
from csrun.system.torch_private import tree_map_only

Batches = Generator[tuple[Position, Any], None, None]


def read_batches(source: BatchSource, start: Position, limit: int | None) -> Batches:
    shares = source.requested_workers
    if not shares:
        yield from itertools.islice(source.read(start), limit)
        return
    context = multiprocessing.get_context("fork")
    workers, pipes = [], []
    try:
        for share in range(shares):
            own_limit = None if limit is None else len(range(share, limit, shares))
            batches = itertools.islice(source.read(start, share, shares), own_limit)
            receiver, sender = context.Pipe(duplex=False)
            pipes.append(receiver)
            with sender, interrupts.deferred():  # in the worker too, until it ignores them
                worker = context.Process(target=_serve, args=(batches, sender, pipes))
                worker.start()
                workers.append(worker)
        for worker, pipe in itertools.cycle(zip(workers, pipes, strict=True)):
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                worker.join()
                raise UserError(
                    f"An input worker died (exit code {worker.exitcode}). If memory ran out, lower "
                    "num_workers; with num_workers: 0 the data loads in the main process."
                ) from None
            if message is None:
                return
            if isinstance(message, UserError):
                raise message
            yield message
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
        for pipe in pipes:
            pipe.close()


def _serve(batches: Iterator[Any], sender: Connection, receivers: list[Connection]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    for receiver in receivers:  # so that the pipe breaks if the main process dies
        receiver.close()
    torch.set_num_threads(1)
    with suppress(BrokenPipeError):
        for message in _messages(batches):
            sender.send_bytes(message)


def _messages(batches: Iterator[Any]) -> Iterator[bytes]:
    try:
        for position, batch in batches:
            # A slice would be pickled with all of the tensor that it was cut from.
            yield pickle.dumps((position, tree_map_only(torch.Tensor, torch.clone, batch)))
        yield pickle.dumps(None)
    except UserError as error:
        yield pickle.dumps(UserError(str(error)))
    except Exception:
        yield pickle.dumps(UserError(f"An input worker failed:\n{traceback.format_exc().rstrip()}"))
