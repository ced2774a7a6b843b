"""The import paths of later Model Zoo releases, which lead to the same objects as ours.

csrun installs three small files, cerebras/modelzoo.py, cerebras/pytorch.py and cerebras_pytorch.py, which
call `stand_in`. It has no cerebras/__init__.py, so other distributions keep their part of that name.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_CONFIGS = "cerebras.modelzoo.config_manager.config_classes.base"

# An entry also covers what lies below it, unless a longer one does.
ALIASES = {
    "cerebras.modelzoo": "modelzoo",
    "cerebras.modelzoo.common.run_utils": "modelzoo.common.pytorch.run_utils",
    "cerebras.modelzoo.common.utils.run.cli_pytorch": "modelzoo.common.run_utils.cli_pytorch",
    "cerebras.modelzoo.models.nlp": "modelzoo.transformers.pytorch",
    **{
        f"{_CONFIGS}.{kind}_config": "modelzoo.common.dataclass_config"
        for kind in ("base", "data", "model", "optimizer", "run", "sparsity")
    },
    **{
        f"{root}{path}": f"modelzoo.common.{target}"
        for root in ("cerebras.pytorch", "cerebras_pytorch", "cerebras_pytorch.experimental")
        for path, target in (("", "cstorch"), (".amp", "pytorch.amp"), (".metrics", "pytorch.metrics"))
    },
}


def stand_in(name: str) -> None:
    """Replace the module that is being imported as `name` with its alias."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    sys.modules[name] = _Package(name)


class _Package(ModuleType):
    """Not the target itself, on which Python would overwrite each child that has another meaning here."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__ = ModuleSpec(name, _FINDER, is_package=True)  # type: ignore[arg-type]
        self.__path__, self.__package__ = [], name

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "__all__" or not attribute.startswith("__"):
            if _FINDER.find_spec(child := f"{self.__name__}.{attribute}"):
                return importlib.import_module(child)
            if target := _target_of(self.__name__):
                return getattr(importlib.import_module(target.name), attribute)
        raise AttributeError(f"module {self.__name__!r} has no attribute {attribute!r}")


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = isinstance(sys.modules.get(name.rpartition(".")[0]), _Package)
        if is_ours and (_has_aliases_below(name) or _target_of(name)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        target = _target_of(name)
        if target is None or target.submodule_search_locations or _has_aliases_below(name):
            sys.modules[name] = _Package(name)
        else:
            sys.modules[name] = importlib.import_module(target.name)


def _target_of(name: str) -> ModuleSpec | None:
    alias = max((each for each in ALIASES if f"{name}.".startswith(f"{each}.")), key=len)
    try:
        return importlib.util.find_spec(ALIASES[alias] + name.removeprefix(alias))
    except ModuleNotFoundError:  # its parent is missing, or is not a package
        return None


def _has_aliases_below(name: str) -> bool:
    return any(alias.startswith(f"{name}.") for alias in ALIASES)


_FINDER = _Finder()
