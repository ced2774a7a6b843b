"""The processes that torchrun starts. The main one runs the training loop, and tells the others what to do.

Orders and reports travel as CPU tensors on gloo, whichever back end carries the gradients.
"""

import json
import os
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from csrun.config.runconfig import RunConfig
from csrun.errors import UserError
from csrun.system.sigterm import Terminated

DEFAULT_ADDRESS = "localhost:8888"
_PATIENCE = timedelta(days=7)  # between two orders, the main process may save or evaluate for long


@dataclass(frozen=True)
class RankEnvironment:
    """This process's place among them, as the environment gives it."""

    rank: int
    count: int
    local_rank: int

    @classmethod
    def from_environment(cls) -> Self | None:
        texts = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
        if not all(texts):
            return None
        if not all(text.isdecimal() for text in texts) or int(texts[0]) >= int(texts[1]):
            raise UserError(
                f"RANK, WORLD_SIZE and LOCAL_RANK are {', '.join(texts)}, but they should be whole numbers, "
                "with RANK below WORLD_SIZE. Unset them, or leave them to torchrun."
            )
        return cls(*map(int, texts))

    def counted_from_main(self, run: RunConfig) -> int:
        """The rank in the process group. The main process is 0 there, as DDP spreads that one's buffers."""
        main = run.main_process_id or 0
        if main >= self.count:
            raise UserError(f"main_process_id is {main}, but the ranks go from 0 to {self.count - 1}.")
        return (self.rank - main) % self.count


class Ranks:
    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self.wants_to_stop = False
        self._orders = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._reports = dist.new_group(backend="gloo")

    def ask_main_to_stop(self) -> None:
        """The main rank learns of it at the end of the current step."""
        self.wants_to_stop = True

    def tell(self, **order: Any) -> None:
        data = torch.frombuffer(bytearray(json.dumps(order).encode()), dtype=torch.uint8)
        dist.broadcast(torch.tensor([len(data)]), 0, self._orders)
        dist.broadcast(data, 0, self._orders)

    def hear(self) -> dict[str, Any]:
        """The main process's next order. An empty one ends the run."""
        dist.broadcast(size := torch.tensor([0]), 0, self._orders)
        dist.broadcast(data := torch.empty(int(size), dtype=torch.uint8), 0, self._orders)
        return json.loads(bytes(data.tolist()))

    def gather(self, numbers: Sequence[float]) -> list[list[float]]:
        """For each of these numbers, its value on every rank."""
        table = torch.zeros(len(numbers), self.count, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table, group=self._reports)
        return table.tolist()


def has_meeting_place() -> bool:
    """torchrun provides one. Under it, torch would start no server at any other address."""
    return bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))


@contextmanager
def ranks_joined(seat: RankEnvironment, run: RunConfig, device: str) -> Iterator[Ranks]:
    backend, url = _backend(run, device), _meeting_place(run)
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Python's would not run while torch waits
    try:
        store, *_ = next(dist.rendezvous(url, seat.rank, seat.count))
        # torchrun keeps its store when it restarts the processes.
        store = dist.PrefixStore(f"csrun/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group(backend, store=store, rank=seat.counted_from_main(run), world_size=seat.count)
        ranks = Ranks()
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Rank {seat.rank} could not join the others through {url}: {error}") from None
    finally:
        signal.signal(signal.SIGTERM, handler)
    with _first_failure_only(store, seat.rank, is_main=ranks.rank == 0):
        yield ranks
        if ranks.rank == 0:
            ranks.tell()
    dist.destroy_process_group()  # not after a failure, when it could wait for the others for ever


@contextmanager
def _first_failure_only(store: dist.Store, rank: int, is_main: bool) -> Iterator[None]:
    """When a process ends, the others' connections break. Only the cause is worth a traceback."""
    try:
        yield
    except BaseException as error:
        is_loss = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
        reason = str(error) if isinstance(error, UserError) else repr(error)
        if is_loss:
            reason = f"it lost another process: {error}"
        first = own = f"{rank}:{'' if isinstance(error, Terminated) else reason}"
        with suppress(RuntimeError):  # without torchrun, the store ends with rank 0
            first = store.compare_set("failure", "", own.encode(errors="replace").decode()).decode()
        culprit, _, reason = first.partition(":")
        if culprit == str(rank) and not is_loss:
            raise
        if not reason:
            raise Terminated from None
        if is_main or culprit == str(rank):
            raise UserError(f"The run failed on rank {culprit}: {reason}") from None
        raise SystemExit(1) from None


def _backend(run: RunConfig, device: str) -> str:
    usable = ["nccl", "gloo"] if device == "GPU" and dist.is_nccl_available() else ["gloo"]
    if run.dist_backend not in (None, *usable):
        raise UserError(
            f"dist_backend is {run.dist_backend}, but on this {device} use {' or '.join(usable)}."
        )
    return run.dist_backend or usable[0]


def _meeting_place(run: RunConfig) -> str:
    if has_meeting_place():
        return "env://"
    if run.init_method not in (None, "env://"):
        return str(run.init_method)
    address = run.dist_addr or DEFAULT_ADDRESS
    if not re.fullmatch(r"[^/]+:\d{1,5}", address):
        raise UserError(f"dist_addr is {address!r}, but it should be HOST:PORT, where rank 0 can listen.")
    return f"tcp://{address}"
