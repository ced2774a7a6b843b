"""The streams between a stage and the next."""

from torch import Tensor

from csrun.plan.wiring import Boundary, Slot
from csrun.runtime.stream import Stream

_NUMBER = [(Slot((), (), "float64"),)]


class Link:
    def __init__(self) -> None:
        # With two slots down, a stage can start on a batch while the next ends the one before.
        self.down, self.up = Stream(2), Stream(1)

    def down_tensors(self, key: int, boundary: Boundary, micro_batches: int) -> list[list[Tensor]]:
        """Those of each micro-batch's forward message, then those of the setup's."""
        return self.down.tensors(key, [*[boundary.forward] * micro_batches, boundary.setup])

    def up_tensors(self, key: int, boundary: Boundary, micro_batches: int) -> list[list[Tensor]]:
        """Those of each micro-batch's backward message, then those of the finish's."""
        return self.up.tensors(key, [*[boundary.backward or ()] * micro_batches, boundary.finish or ()])

    def close(self) -> None:
        self.down.close()
        self.up.close()


def sum_over_stages(own: float, before: Link | None, after: Link | None) -> float:
    """Every stage calls it at the same point, and gets the same total."""
    total = own + (_receive(after.up) if after else 0.0)
    if before:
        _send(before.up, total)
        total = _receive(before.down)
    if after:
        _send(after.down, total)
    return total


def _send(stream: Stream, number: float) -> None:
    stream.claim()
    stream.tensors("number", _NUMBER)[0][0].fill_(number)
    stream.send()


def _receive(stream: Stream) -> float:
    stream.next_header()
    number = stream.tensors("number", _NUMBER)[0][0].item()
    stream.release()
    return number
