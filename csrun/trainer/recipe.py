"""Where the Trainer gets its model, optimizer and data: from a run.py and its params, or ready-made."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from csrun.config.params import write_params
from csrun.config.schema import CheckedParams
from csrun.data.batch_source import BatchSource, Position
from csrun.errors import UserError
from csrun.model_api.metrics import collect_metrics_of
from csrun.optim.build import build_optimizer, build_update_rule
from csrun.optim.loss_scaling import LossScaler
from csrun.optim.update_rule import UpdateRule
from csrun.results.model_dir import ModelDir

ModelFn = Callable[[dict[str, Any]], torch.nn.Module]
DataFn = Callable[[dict[str, Any]], Iterable[Any]]


@dataclass(frozen=True)
class UserCode:
    """The functions that a run.py hands over. Each takes the params."""

    model_fn: ModelFn
    train_data_fn: DataFn | None = None
    eval_data_fn: DataFn | None = None
    config_class: Any = None  # replaces `model_fn.config_class`


class ParamsRecipe:
    """Calls a run.py's functions, each with freshly seeded RNGs, and checks what they return.

    In both recipes, `mode` is "train" or "eval", and the learning-rate schedule is read at the global step
    plus `schedule_offset`.
    """

    def __init__(self, checked: CheckedParams, code: UserCode) -> None:
        self._params, self._config, self._code = checked.params, checked.config, code

    def model(self, seed: int) -> torch.nn.Module:
        model = self._code.model_fn(self._seeded_params(seed))
        if not isinstance(model, torch.nn.Module):
            raise UserError(f"model_fn(params) must return a torch.nn.Module, not {type(model).__name__}.")
        return model

    def optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        assert self._config.optimizer
        return build_optimizer(self._config.optimizer, model)

    def update_rule(self, optimizer: torch.optim.Optimizer, schedule_offset: int) -> UpdateRule:
        assert self._config.optimizer
        return build_update_rule(self._config.optimizer, optimizer, schedule_offset)

    def loss_scaler(self, device: str) -> LossScaler:
        return LossScaler(self._config.optimizer, device)

    def loader(self, mode: str, seed: int) -> Iterable[Any]:
        data_fn = self._code.train_data_fn if mode == "train" else self._code.eval_data_fn
        asked = self._config.runconfig.mode
        if data_fn is None:
            raise UserError(f"--mode {asked} needs data, but run.py passes no {mode}_data_fn.")
        try:
            loader = data_fn(self._seeded_params(seed))
        except KeyError as error:
            if error.args != (f"{mode}_input",) or f"{mode}_input" in self._params:
                raise
            raise UserError(f"--mode {asked} needs the section {mode}_input in the params.") from None
        if not hasattr(loader, "__iter__"):
            raise UserError(f"{mode}_data_fn(params) must return a DataLoader, not {type(loader).__name__}.")
        return loader

    def example_batch(self, mode: str, seed: int) -> Any:
        if example_batch := getattr(self._code.model_fn, "example_batch", None):
            return example_batch({**self._params, "runconfig": {**self._params["runconfig"], "mode": mode}})
        return _first_batch(self.loader(mode, seed), seed)

    def save_params(self, seed: int) -> None:
        """Leave in `model_dir` the params that repeat this run."""
        run = self._config.runconfig
        self._params["runconfig"]["seed"] = seed
        write_params(self._params, ModelDir(run.model_dir).params(run.mode))

    def _seeded_params(self, seed: int) -> dict[str, Any]:
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        self._params["runconfig"]["seed"] = seed
        return self._params


class ObjectRecipe:
    """Hands out a model, an optimizer and loaders that the caller has already made."""

    def __init__(
        self,
        model: torch.nn.Module,
        rule: UpdateRule | None,
        train_loader: Iterable[Any] | None,
        eval_loader: Iterable[Any] | None,
    ) -> None:
        self._model, self._rule = model, rule
        self._loaders = {"train": train_loader, "eval": eval_loader}

    def model(self, seed: int) -> torch.nn.Module:
        collect_metrics_of(self._model)
        return self._model

    def optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        if self._rule is None:
            raise UserError("Training needs an optimizer, but the Trainer was given none.")
        return self._rule.optimizer

    def update_rule(self, optimizer: torch.optim.Optimizer, schedule_offset: int) -> UpdateRule:
        assert self._rule
        if (schedule := self._rule.learning_rate) is None:
            return self._rule
        return replace(self._rule, learning_rate=lambda step: schedule(step + schedule_offset))

    def loss_scaler(self, device: str) -> LossScaler:
        return LossScaler(None, device)

    def loader(self, mode: str, seed: int) -> Iterable[Any]:
        if (loader := self._loaders[mode]) is None:
            raise UserError(f"This mode needs a {mode}_loader, but the Trainer was given none.")
        return loader

    def example_batch(self, mode: str, seed: int) -> Any:
        return _first_batch(self.loader(mode, seed), seed)

    def save_params(self, seed: int) -> None:
        """Objects cannot be written as params."""


Recipe = ParamsRecipe | ObjectRecipe


def _first_batch(loader: Iterable[Any], seed: int) -> Any:
    _, batch = next(BatchSource(loader, seed, repeat=False).read(Position()))
    return batch
