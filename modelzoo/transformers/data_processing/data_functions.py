"""Builds the three functions of a model folder's data.py from a function that makes a data processor."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .example_processor import batch_like
from .loading import section_of

MakeProcessor = Callable[[dict[str, Any], str], Any]  # takes the params and an input section's name
DataFunction = Callable[[dict[str, Any]], Any]


def data_functions(make: MakeProcessor) -> tuple[DataFunction, DataFunction, DataFunction]:
    """Return `train_input_dataloader`, `eval_input_dataloader` and `example_batch`."""
    return (
        partial(_dataloader, make, "train_input"),
        partial(_dataloader, make, "eval_input"),
        partial(_example_batch, make),
    )


def _dataloader(make: MakeProcessor, section: str, params: dict[str, Any]) -> Any:
    return make(params, section).create_dataloader()


def _example_batch(make: MakeProcessor, params: dict[str, Any]) -> Any:
    return batch_like(make(params, section_of(params)))
