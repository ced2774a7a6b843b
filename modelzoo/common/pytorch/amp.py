"""Mixed precision as a model sees it. `model.mixed_precision` in the params turns it on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from csrun.model_api.run_context import get_half_dtype

__all__ = ["autocast", "get_half_dtype"]


@contextmanager
def autocast(enabled: bool = True, dtype: torch.dtype | None = None) -> Iterator[None]:
    """`enabled=False` keeps a block in full precision; otherwise the params decide, also on the dtype."""
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            if not enabled and torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
