"""Calls the functions that a run.py hands over, each freshly seeded, and checks what they return."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from csrun.errors import UserError
from csrun.state.batches import BatchSource, Position

ModelFn = Callable[[dict[str, Any]], torch.nn.Module]
DataFn = Callable[[dict[str, Any]], Iterable[Any]]


@dataclass(frozen=True)
class UserCode:
    model_fn: ModelFn
    train_data_fn: DataFn | None = None
    eval_data_fn: DataFn | None = None
    config_class: Any = None  # in place of the model's own

    def model(self, params: dict[str, Any], seed: int) -> torch.nn.Module:
        _seed(seed)
        model = self.model_fn(params)
        if not isinstance(model, torch.nn.Module):
            raise UserError(f"model_fn(params) must return a torch.nn.Module, not {type(model).__name__}.")
        return model

    def loader(self, params: dict[str, Any], seed: int, mode: str) -> Iterable[Any]:
        data_fn = self.train_data_fn if mode == "train" else self.eval_data_fn
        asked = params["runconfig"]["mode"]
        if data_fn is None:
            raise UserError(f"--mode {asked} needs data, but run.py passes no {mode}_data_fn.")
        _seed(seed)
        try:
            loader = data_fn(params)
        except KeyError as error:
            if error.args != (f"{mode}_input",) or f"{mode}_input" in params:
                raise
            raise UserError(f"--mode {asked} needs the section {mode}_input in the params.") from None
        if not hasattr(loader, "__iter__"):
            raise UserError(f"{mode}_data_fn(params) must return a DataLoader, not {type(loader).__name__}.")
        return loader

    def example_batch(self, params: dict[str, Any], seed: int, mode: str) -> Any:
        if example_batch := getattr(self.model_fn, "example_batch", None):
            return example_batch({**params, "runconfig": {**params["runconfig"], "mode": mode}})
        _, batch = next(BatchSource(self.loader(params, seed, mode), seed, repeat=False).read(Position()))
        return batch


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
