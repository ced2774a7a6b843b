"""The forms of an input section's `micro_batch_size`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt


def _plain(size: Any) -> Any:
    if isinstance(size, Mapping) and size.keys() == {"explore"}:
        return "explore"  # its min and max are for the vendor's search
    return size.lower() if isinstance(size, str) else size


MicroBatchSize = Annotated[
    PositiveInt | Literal["auto", "explore", "disable"] | None, BeforeValidator(_plain)
]
