"""Find and import the files that register things: the zoo's, and those in users' folders."""

import ast
import fnmatch
import functools
import hashlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import expanded
from csrun.user_input.spelling import did_you_mean

PATHS_VARIABLE = "CSRUN_REGISTRY_PATHS"
KINDS = ("model_path", "loss_path", "dataloader_path", "datasetprocessor_path")

_ZOO = Path(__file__).resolve().parents[1]
_DECORATORS = {
    "model": "register_model",
    "loss": "register_loss",
    "data processor": "register_datasetprocessor",
    "dataset": "register_dataset",
    "config": "register_config",
    "scheduler": "register_lr_scheduler",
}

_neighbours: dict[Path, ModuleType] = {}  # what users' files have imported by bare name


class Folders:
    """Users' folders. Each file is imported once, and only when a query needs it."""

    def __init__(self) -> None:
        self._waiting: list[Path] = []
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
            while self._waiting:
                for file in _python_files(self._waiting[0]):
                    import_if_it_registers(file, self._waiting[0])
                del self._waiting[0]  # only now, so that a broken file fails every query and not just one
        finally:
            self._importing = False

    def _add(self, folder: Path, source: str) -> None:
        folder = expanded(folder).resolve()
        if folder in self._seen:
            return
        if not folder.is_dir():
            raise UserError(f"{source}: {folder} is not a folder.{mount_hint(folder)}")
        self._seen.add(folder)
        self._waiting.append(folder)


@functools.cache
def zoo_files(kind: str) -> dict[str, list[Path]]:
    """Where the zoo registers each name. Its source is only read, as importing it would load torch."""
    files: dict[str, list[Path]] = {}
    for file in _python_files(_ZOO):
        with _naming_faults_of(file):
            source = file.read_bytes()
            if _DECORATORS[kind].encode() not in source:
                continue
            for call in ast.walk(ast.parse(source, file)):
                if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == _DECORATORS[kind]:
                    for name in _names_in(call, file):
                        files.setdefault(name, []).append(file)
    return files


def _names_in(call: ast.Call, file: Path) -> list[str]:
    try:
        names = ast.literal_eval(call.args[0])
    except (ValueError, IndexError):  # only running the file can tell
        import_from_zoo(file)
        return []
    return [names] if isinstance(names, str) else list(names)


def import_from_zoo(file: Path) -> None:
    import_if_it_registers(file, _ZOO)


def import_if_it_registers(file: Path, root: Path, kinds: Iterable[str] = tuple(_DECORATORS)) -> None:
    """Scripts and helpers that mention no decorator are never run."""
    with _naming_faults_of(file):
        content = file.read_bytes()
        if not any(_DECORATORS[kind].encode() in content for kind in kinds) or _is_imported(file):
            return
        if _is_the_zoos(file):
            importlib.import_module(_dotted("modelzoo", file.relative_to(_ZOO)))
        else:
            with _bare_imports_from([file.parent, root]):
                if "." in "".join(file.parent.relative_to(root).parts):  # no dotted name reaches v1.2/
                    root = file.parent
                importlib.import_module(_dotted(_package_for(root), file.relative_to(root)))


@contextmanager
def _naming_faults_of(file: Path) -> Iterator[None]:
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


def _is_the_zoos(file: Path) -> bool:
    return file.is_relative_to(_ZOO) and "." not in str(file.relative_to(_ZOO).with_suffix(""))


def _python_files(root: Path) -> Iterator[Path]:
    """Leave out hidden folders, and the Python environments and results that lie beside people's code."""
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


def _dotted(package: str, file: Path) -> str:
    return ".".join([package, *file.with_suffix("").parts]).removesuffix(".__init__")


def _package_for(root: Path) -> str:
    """A name under which the folder is a package, so that relative imports work and no two folders clash."""
    name = f"_registered_{hashlib.sha256(bytes(root)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(root)]
        sys.modules[name] = module_from_spec(spec)
    return name


@contextmanager
def _bare_imports_from(folders: Sequence[Path]) -> Iterator[None]:
    """Let `import config` mean this folder's file, though every model folder has one of that name."""
    siblings = {file.stem: file for folder in reversed(folders) for file in folder.glob("*.py")}
    hidden = {}
    for name in siblings.keys() & sys.modules.keys() - sys.stdlib_module_names - {"__main__"}:
        file = _file_of(name)
        if file and file.name == f"{name}.py" and file.resolve() != siblings[name]:  # never a package
            hidden[name] = sys.modules.pop(name)
    before, added = set(sys.modules), [str(folder) for folder in folders]
    sys.modules.update(
        {
            name: _neighbours[file]
            for name, file in siblings.items()
            if file in _neighbours and name not in before
        }
    )
    already_visible = {Path(entry).resolve() for entry in sys.path}
    sys.path[:0] = added
    try:
        yield
    finally:
        for entry in added:
            sys.path.remove(entry)
        for name in siblings.keys() & sys.modules.keys() - before:
            is_sibling = _file_of(name) == siblings[name]
            if is_sibling and (name in hidden or siblings[name].parent not in already_visible):
                _neighbours[siblings[name]] = sys.modules.pop(name)
        sys.modules.update(hidden)
