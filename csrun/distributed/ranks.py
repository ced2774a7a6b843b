"""Joins the processes that torchrun starts into a Group."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist

from csrun.config.runconfig import RunConfig
from csrun.distributed.group import PEER_TIMEOUT, Group
from csrun.errors import UserError
from csrun.system.interrupts import Terminated

DEFAULT_ADDRESS = "localhost:8888"


@dataclass(frozen=True)
class RankEnvironment:
    """This process's RANK, WORLD_SIZE and LOCAL_RANK."""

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
        """The rank in the process group. The main process is 0 there, as DDP broadcasts its buffers."""
        main = run.main_process_id or 0
        if main >= self.count:
            raise UserError(f"main_process_id is {main}, but the ranks go from 0 to {self.count - 1}.")
        return (self.rank - main) % self.count


class Ranks(Group):
    """All ranks share one store. They wait for each other in gloo, which notices a lost rank at once."""

    def __init__(self, name: str, store: dist.Store) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size(), name, store, [store])
        # NCCL takes no CPU tensors. Only between steps may a rank be busy for longer than torch's timeout.
        self._between_steps = dist.new_group(backend="gloo", timeout=PEER_TIMEOUT)
        self._within_steps = dist.new_group(backend="gloo")

    def send(self, **message: Any) -> None:
        super().send(**message)
        self.barrier()

    def receive(self) -> dict[str, Any]:
        self.barrier()
        return super().receive()

    def barrier(self) -> None:
        dist.barrier(self._between_steps)

    def all_gather(self, *numbers: float) -> list[list[float]]:
        """Return, for each of these numbers, its value on every rank."""
        table = torch.zeros(len(numbers), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table, group=self._within_steps)
        return table.tolist()


def has_torchrun_store() -> bool:
    """Whether torchrun provides the store. Under it, torch would start no server at any other address."""
    return bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))


@contextmanager
def join_ranks(place: RankEnvironment, run: RunConfig, device: str) -> Iterator[Ranks]:
    """Set up torch's default process group too, which DDP uses."""
    backend, url, rank = _backend(run, device), _store_url(run), place.counted_from_main(run)
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Python's would not run while torch waits
    try:
        store, *_ = next(dist.rendezvous(url, place.rank, place.count))
        # torchrun keeps its store when it restarts the processes.
        store = dist.PrefixStore(f"csrun/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=place.count)
        group = Ranks(f"rank {place.rank}", store)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Rank {place.rank} could not join the others through {url}: {error}") from None
    finally:
        signal.signal(signal.SIGTERM, handler)
    with _reporting_first_failure(group):
        yield group
        if rank == 0:
            group.send()  # an empty message ends the other ranks' loops
        group.barrier()  # without torchrun the store ends with rank 0, so all must have read that message
    dist.destroy_process_group()  # not after a failure, when it could wait for the others for ever


@contextmanager
def _reporting_first_failure(group: Group) -> Iterator[None]:
    """When a process ends, the others' connections break. Only the cause is worth a traceback."""
    try:
        yield
    except BaseException as error:
        is_loss = isinstance(error, dist.DistNetworkError) or (
            isinstance(error, RuntimeError) and "gloo/transport" in str(error)
        )
        cause = UserError(f"it lost another process: {error}") if is_loss else error
        own = group.announce_ending(None if isinstance(error, Terminated) else cause)
        culprit, failure = own
        with suppress(dist.DistError):  # without torchrun, the store ends with rank 0
            culprit, failure = group.first_ending() or own
        if culprit == group.name and not is_loss:
            raise
        if not failure:
            raise Terminated from None
        if group.rank == 0 or culprit == group.name:
            raise UserError(f"The run failed on {culprit}: {failure}") from None
        raise SystemExit(1) from None


def _backend(run: RunConfig, device: str) -> str:
    usable = ["nccl", "gloo"] if device == "GPU" and dist.is_nccl_available() else ["gloo"]
    if run.dist_backend not in (None, *usable):
        raise UserError(
            f"dist_backend is {run.dist_backend}, but on this {device} use {' or '.join(usable)}."
        )
    return run.dist_backend or usable[0]


def _store_url(run: RunConfig) -> str:
    if has_torchrun_store():
        return "env://"
    if run.init_method not in (None, "env://"):
        return str(run.init_method)
    address = run.dist_addr or DEFAULT_ADDRESS
    if not re.fullmatch(r"[^/]+:\d{1,5}", address):
        raise UserError(f"dist_addr is {address!r}, but it should be HOST:PORT, where rank 0 can listen.")
    return f"tcp://{address}"
