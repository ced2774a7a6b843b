"""Where the registry finds definitions: a table of the zoo's own, and a search of users' folders."""

import fnmatch
import hashlib
import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import expanded
from csrun.user_input.messages import did_you_mean

PATHS_VARIABLE = "CSRUN_REGISTRY_PATHS"
KINDS = ("model_path", "loss_path", "dataloader_path", "datasetprocessor_path")

_MODELS, _DATA = "modelzoo.transformers.pytorch", "modelzoo.transformers.data_processing"

# The module that registers each of the zoo's names. With this table, listing names does not import torch.
# A test compares it with the decorators.
ZOO_MODULES = {
    "model": {
        "fc_mnist": "modelzoo.fc_mnist.pytorch.model",
        "bert": f"{_MODELS}.bert.model",
        "roberta": f"{_MODELS}.bert.model",
        "bert/classifier": f"{_MODELS}.bert.fine_tuning.classifier.model",
        "gpt2": f"{_MODELS}.gpt2.model",
        **dict.fromkeys(["bloom", "btlm", "jais", "mpt", "santacoder", "starcoder"], f"{_MODELS}.gpt2.model"),
        "gpt3": f"{_MODELS}.gpt3.model",
        **dict.fromkeys(["llama", "mistral", "qwen2"], f"{_MODELS}.llama.model"),
        "hugging_face": f"{_MODELS}.hugging_face.model",
        "t5": f"{_MODELS}.t5.model",
        "transformer": f"{_MODELS}.t5.model",
    },
    "loss": {
        "BertPretrainModelLoss": "modelzoo.losses.bert",
        "BertForSequenceClassificationLoss": "modelzoo.losses.bert",
        "GPTLMHeadModelLoss": "modelzoo.losses.language_model",
        "T5ForConditionalGenerationLoss": "modelzoo.losses.t5",
    },
    "data processor": {
        "BertCSVDataProcessor": f"{_DATA}.bert_processors",
        "BertCSVDynamicMaskDataProcessor": f"{_DATA}.bert_processors",
        "SST2DataProcessor": f"{_DATA}.glue_processors",
        "MNLIDataProcessor": f"{_DATA}.glue_processors",
        "GptHDF5DataProcessor": f"{_DATA}.processors",
        "GptHDF5MapDataProcessor": f"{_DATA}.processors",
        "DummyDataProcessor": f"{_DATA}.processors",
        "DummyIterableDataProcessor": f"{_DATA}.processors",
        "HuggingFaceDataProcessor": f"{_DATA}.hugging_face_processors",
        "HuggingFaceIterableDataProcessor": f"{_DATA}.hugging_face_processors",
        "T5DynamicDataProcessor": f"{_DATA}.t5_processors",
        "TransformerDynamicDataProcessor": f"{_DATA}.t5_processors",
    },
}

_ZOO = Path(__file__).resolve().parents[1]
_DECORATORS = re.compile(rb"register_(model|loss|dataset|datasetprocessor|config|lr_scheduler)")

_sibling_modules: dict[Path, ModuleType] = {}  # modules that users' files imported by bare name


class UserFolders:
    """The folders that users have registered. Each file in them is imported once, at the next query."""

    def __init__(self) -> None:
        self._pending = [_ZOO]  # for files that a user has added to the zoo
        self._seen: set[Path] = set()
        self._importing = False  # a file may query the registry while it is imported

    def add(self, kind: str, folder: Path) -> None:
        if kind not in KINDS:
            hint = did_you_mean(str(kind), KINDS) or f" The kinds are: {', '.join(KINDS)}."
            raise UserError(f"register_paths: {kind!r} is not a kind of path.{hint}")
        self._add(folder, kind)

    def import_all(self) -> None:
        for folder in filter(None, os.environ.get(PATHS_VARIABLE, "").split(os.pathsep)):
            self._add(Path(folder), PATHS_VARIABLE)
        if self._importing:
            return
        self._importing = True
        try:
            while self._pending:
                for file in _python_files(self._pending[0]):
                    if not _is_known_zoo_file(file):
                        _import_if_it_registers(file, self._pending[0])
                del self._pending[0]  # after the imports, so that a broken file fails every query
        finally:
            self._importing = False

    def _add(self, folder: Path, source: str) -> None:
        folder = expanded(folder).resolve()
        if folder in self._seen:
            return
        if not folder.is_dir():
            raise UserError(f"{source}: {folder} is not a folder.{mount_hint(folder)}")
        self._seen.add(folder)
        self._pending.append(folder)


def import_config_in(folder: Path) -> None:
    """Import a model folder's config.py, if it registers a config class."""
    if (folder / "config.py").is_file():
        _import_if_it_registers(folder / "config.py", folder, re.compile(b"register_config"))


def _import_if_it_registers(file: Path, root: Path, decorators: re.Pattern[bytes] = _DECORATORS) -> None:
    """Import `file` if it mentions one of the decorators, so that unrelated scripts are never run."""
    with _reporting_import_errors(file):
        if not decorators.search(file.read_bytes()) or _is_imported(file):
            return
        if _is_zoo_module(file):
            importlib.import_module(_module_name("modelzoo", file.relative_to(_ZOO)))
            return
        with _bare_imports_from([file.parent, root]):
            if "." in "".join(file.parent.relative_to(root).parts):  # a folder like v1.2 has no module name
                root = file.parent
            importlib.import_module(_module_name(_package_for(root), file.relative_to(root)))


@contextmanager
def _reporting_import_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UserError(
            f"The registry cannot import {file}{line}: {type(error).__name__}: {error}. "
            "Mend the file, or move it out of the registered folder."
        ) from None


def _is_zoo_module(file: Path) -> bool:
    return file.is_relative_to(_ZOO) and "." not in str(file.relative_to(_ZOO).with_suffix(""))


def _is_known_zoo_file(file: Path) -> bool:
    """Return whether the file is in ZOO_MODULES, or is part of the registry itself."""
    if not _is_zoo_module(file):
        return False
    name = _module_name("modelzoo", file.relative_to(_ZOO))
    is_listed = any(name in table.values() for table in ZOO_MODULES.values())
    return is_listed or name.startswith(("modelzoo.common.", "modelzoo.compat."))


def _python_files(root: Path) -> Iterator[Path]:
    """Yield the Python files under `root`, skipping hidden folders, Python environments and model_dir."""
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if _may_hold_code(Path(folder, name)))
        yield from (Path(folder, name) for name in sorted(files) if fnmatch.fnmatch(name, "[!.]*.py"))


def _may_hold_code(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in ("__pycache__", "model_dir", "site-packages"):
        return False
    return not os.path.exists(folder / "pyvenv.cfg")  # noqa: PTH110 (Path.exists raises without permission)


def _file_of(name: str) -> Path | None:
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) else None


def _is_imported(file: Path) -> bool:
    names = [name for name in list(sys.modules) if name.rpartition(".")[2] in (file.stem, "__main__")]
    return any((known := _file_of(name)) and known.resolve() == file.resolve() for name in names)


def _module_name(package: str, file: Path) -> str:
    return ".".join([package, *file.with_suffix("").parts]).removesuffix(".__init__")


def _package_for(root: Path) -> str:
    """Make the folder a package with a unique name, so that its relative imports work. Return the name."""
    name = f"_registered_{hashlib.sha256(bytes(root)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(root)]
        sys.modules[name] = module_from_spec(spec)
    return name


@contextmanager
def _bare_imports_from(folders: Sequence[Path]) -> Iterator[None]:
    """Make bare imports such as `import config` find the files in `folders`.

    Every model folder has its own config.py. So modules of the same name from other folders are taken out of
    `sys.modules` meanwhile, and these folders' modules are moved to `_sibling_modules` afterwards.
    """
    siblings = {file.stem: file for folder in reversed(folders) for file in folder.glob("*.py")}
    shadowed = {}
    for name in siblings.keys() & sys.modules.keys() - sys.stdlib_module_names - {"__main__"}:
        file = _file_of(name)
        if file and file.name == f"{name}.py" and file.resolve() != siblings[name]:  # packages stay visible
            shadowed[name] = sys.modules.pop(name)
    before, added = set(sys.modules), [str(folder) for folder in folders]
    for name, file in siblings.items():
        if file in _sibling_modules and name not in before:
            sys.modules[name] = _sibling_modules[file]
    already_visible = {Path(entry).resolve() for entry in sys.path}
    sys.path[:0] = added
    try:
        yield
    finally:
        for entry in added:
            sys.path.remove(entry)
        for name in siblings.keys() & sys.modules.keys() - before:
            is_sibling = _file_of(name) == siblings[name]
            if is_sibling and (name in shadowed or siblings[name].parent not in already_visible):
                _sibling_modules[siblings[name]] = sys.modules.pop(name)
        sys.modules.update(shadowed)
