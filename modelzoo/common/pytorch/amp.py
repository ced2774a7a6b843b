"""Mixed precision for a model's code. `model.mixed_precision` in the params turns it on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from csrun.model_api.run_context import get_half_dtype

__all__ = ["autocast", "get_half_dtype"]


@contextmanager
def autocast(enabled: bool = True, dtype: torch.dtype | None = None) -> Iterator[None]:
    """With `enabled=False`, run a block in full precision. Otherwise do nothing: the params set autocast."""
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            if not enabled and torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
