"""Models, losses and data processors by name.

    @registry.register_model("gpt2", datasetprocessor=["GptHDF5DataProcessor"])   # in a folder's model.py
    class Gpt2Model(nn.Module):
        config_class = Gpt2Config

    @registry.register_loss("GPTLMHeadModelLoss")                # in any file of modelzoo/losses/
    class GPTLMHeadModelLoss(nn.Module): ...

    @registry.register_datasetprocessor("GptHDF5DataProcessor")  # in any file
    class GptHDF5DataProcessor:
        config_class = GptInputConfig

A user's definition wins over the zoo's of the same name; any other repeated name is an error. A file of the
zoo is imported only when one of its names is asked for.
"""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from csrun.errors import UserError
from csrun.user_input.spelling import did_you_mean
from modelzoo.common import discovery

__all__ = ["registry"]

T = TypeVar("T")


class UnknownName(UserError, ValueError):
    """Also a ValueError, so that a config class reports it with the file and the key."""


@dataclass(frozen=True)
class _Entry:
    value: Any
    file: Path
    processors: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()


class Registry:
    def __init__(self) -> None:
        self._zoo: dict[str, dict[str, _Entry]] = defaultdict(dict)  # by kind, then by name
        self._own: dict[str, dict[str, _Entry]] = defaultdict(dict)
        self._folders = discovery.Folders()

    def register_paths(self, kind: str, path: str | os.PathLike[str]) -> None:
        """Have the next query import each file under `path` that uses one of the decorators."""
        self._folders.add(kind, Path(path))

    def register_model(
        self,
        model_name: str | Iterable[str],
        datasetprocessor: Iterable[str] = (),
        dataset: Iterable[str] = (),
    ) -> Callable[[T], T]:
        return self._decorator("model", model_name, _names(datasetprocessor), _names(dataset))

    def register_loss(self, name: str) -> Callable[[T], T]:
        return self._decorator("loss", name)

    def register_datasetprocessor(self, name: str) -> Callable[[T], T]:
        return self._decorator("data processor", name)

    def register_dataset(self, name: str) -> Callable[[T], T]:
        return self._decorator("dataset", name)

    def register_lr_scheduler(self, name: str) -> Callable[[T], T]:
        return self._decorator("scheduler", name)

    def register_config(self, name: str) -> Callable[[T], T]:
        """Give the model `name` this config class. A later one replaces it."""
        return self._decorator("config", name)

    def list_models(self) -> list[str]:
        return self._list("model")

    def list_loss(self) -> list[str]:
        return self._list("loss")

    def list_lr_scheduler(self) -> list[str]:
        return self._list("scheduler")

    def list_datasetprocessor(self, model_name: str | None = None) -> list[str]:
        return (
            sorted(self._find("model", model_name).processors) if model_name else self._list("data processor")
        )

    def list_dataset(self, model_name: str | None = None) -> list[str]:
        return sorted(self._find("model", model_name).datasets) if model_name else self._list("dataset")

    def get_model_class(self, name: str) -> Any:
        return self._find("model", name).value

    def get_loss_class(self, name: str) -> Any:
        return self._find("loss", name).value

    def get_datasetprocessor_class(self, name: str) -> Any:
        return self._find("data processor", name).value

    def get_config_class(self, name: str) -> Any:
        """The class registered under this name, else the model's `config_class`, else None."""
        if name in self._list("config"):
            return self._find("config", name).value
        try:
            return getattr(self.get_model_class(name), "config_class", None)
        except UnknownName:
            return None

    def config_for(self, model: Any, folder: Path) -> Any:
        """The config class for a run of `model` from this folder. It never imports the zoo's other models."""
        self._folders.import_all()
        if (folder / "config.py").is_file():
            discovery.import_if_it_registers(folder / "config.py", folder, ["config"])
        entries = [*self._own["model"].items(), *self._zoo["model"].items()]
        names = [name for name, entry in entries if entry.value is model]
        for name in [*names, folder.name]:
            if entry := self._known("config").get(name):
                return entry.value
        return getattr(model, "config_class", None)

    def get_run_path(self, name: str) -> str:
        """The model's folder."""
        return str(self._find("model", name).file.parent)

    def spelling(self, kind: str, name: str) -> str:
        """The registered name that `name` is, in any letter case."""
        known = self._list(kind)
        if name in known:
            return name
        if len(alike := [each for each in known if each.lower() == str(name).lower()]) == 1:
            return alike[0]
        hint = did_you_mean(str(name), known) or f" There are: {', '.join(known) or 'none'}."
        raise UnknownName(f"No {kind} is registered as {name}.{hint}")

    def _find(self, kind: str, name: str) -> _Entry:
        name = self.spelling(kind, name)
        if name not in self._own[kind]:
            for file in discovery.zoo_files(kind).get(name, ()):
                discovery.import_from_zoo(file)
        return self._known(kind)[name]

    def _known(self, kind: str) -> dict[str, _Entry]:
        return self._zoo[kind] | self._own[kind]

    def _list(self, kind: str) -> list[str]:
        self._folders.import_all()
        return sorted({*discovery.zoo_files(kind), *self._known(kind)})

    def _decorator(self, kind: str, names: str | Iterable[str], *lists: tuple[str, ...]) -> Callable[[T], T]:
        if callable(names):
            raise UserError(f'The decorator of {names.__name__} needs a name, as in ("{names.__name__}").')
        caller = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
        assert caller
        file = Path(caller.f_code.co_filename).resolve()
        is_zoos = caller.f_globals.get("__name__", "").startswith("modelzoo.")
        table = (self._zoo if is_zoos else self._own)[kind]

        def register(value: T) -> T:
            for name in _names(names):
                first = table.get(name)
                # One file may be imported twice, as a script and as a part of a package.
                if first and kind != "config" and _place(first.value, first.file) != _place(value, file):
                    raise UserError(
                        f"The {kind} {name} is registered twice: by {_place(first.value, first.file)} and by "
                        f"{_place(value, file)}. Give one of them another name."
                    )
                table[name] = _Entry(value, file, *lists)
            return value

        return register


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _place(value: Any, file: Path) -> str:
    return f"{getattr(value, '__qualname__', value)} in {file}"


registry = Registry()
