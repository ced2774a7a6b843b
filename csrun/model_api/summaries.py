"""Scalars that a model reports from inside `forward`, for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from csrun.errors import UserError
from csrun.model_api.host_calls import call_on_host

_sinks: list[Callable[[str, float], None]] = []


def scalar_summary(name: str, value: torch.Tensor | float) -> None:
    """Report one number under `name`. Outside a run, this does nothing."""
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise UserError(
            f"scalar_summary({name!r}) was given a tensor of shape {list(value.shape)}. "
            "Reduce it to one number, for example with .mean()."
        )
    call_on_host(_report, name, value)


@contextmanager
def summaries_to(sink: Callable[[str, float], None]) -> Iterator[None]:
    """Inside the block, send each summary to `sink(name, value)`."""
    _sinks.append(sink)
    try:
        yield
    finally:
        _sinks.pop()


def _report(name: str, value: torch.Tensor | float) -> None:
    if _sinks:
        _sinks[-1](name, float(value))
