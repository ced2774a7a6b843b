"""What a model or data loader may ask about the run that it is part of."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch


class _Run(NamedTuple):
    use_cs: bool
    half_dtype: torch.dtype
    is_main: bool = True


# Not a ContextVar, which a loader's threads would not inherit.
_runs = [_Run(use_cs=False, half_dtype=torch.bfloat16)]


@contextmanager
def running(use_cs: bool, half_dtype: torch.dtype | None, is_main: bool = True) -> Iterator[None]:
    """Describe the run inside the block. A run without mixed precision has float32 as its half type."""
    _runs.append(_Run(use_cs, half_dtype or torch.float32, is_main))
    try:
        yield
    finally:
        _runs.pop()


def use_cs() -> bool:
    """Whether the model is compiled for the simulated wafer and not run by plain PyTorch."""
    return _runs[-1].use_cs


def is_main_process() -> bool:
    """False in those of torchrun's processes that neither log nor save."""
    return _runs[-1].is_main


def get_half_dtype() -> torch.dtype:
    """The type in which this run's mixed precision computes."""
    return _runs[-1].half_dtype


class _HalfDtype:
    @property
    def half_dtype(self) -> torch.dtype:
        return get_half_dtype()


half_dtype_instance = _HalfDtype()
