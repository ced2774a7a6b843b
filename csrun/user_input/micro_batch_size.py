"""The type of an input section's `micro_batch_size`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt


def _normalize(size: Any) -> Any:
    if isinstance(size, Mapping) and size.keys() == {"explore"}:
        return "explore"  # ignore its min and max, which are for Cerebras's own search
    return size.lower() if isinstance(size, str) else size


MicroBatchSize = Annotated[
    PositiveInt | Literal["auto", "explore", "disable"] | None, BeforeValidator(_normalize)
]
