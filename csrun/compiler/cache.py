"""The folders in a compile_dir. Each appears whole or not at all, and is checked before it is trusted.

Jobs share them without waiting for each other, so nothing that a job may be using is ever taken away.
"""

import hashlib
import json
import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import csrun
from csrun.errors import UserError
from csrun.plan.wiring import program_folder
from csrun.system import leftovers, locks

log = logging.getLogger(__name__)

INPUTS_FILE = "inputs.json"
MAX_PROGRAMS = 512  # shapes of batch that the cache keeps for one compile
_CHECKSUMS_FILE = "checksums.json"
_FOR_READERS = (".svg", ".txt", ".log")  # people may edit or delete these


def digest(*texts: str | bytes) -> int:
    """63 bits, so that it fits a stream's header."""
    hasher = hashlib.blake2b(digest_size=8)
    for text in texts:
        hasher.update(text.encode() if isinstance(text, str) else text)
    return int.from_bytes(hasher.digest()) >> 1


@cache
def compiler_version() -> str:
    """Follows the source too, so that a checkout never runs programs that its former self wrote."""
    root = Path(csrun.__file__).parent
    patterns = ("compiler/**/*.py", "compiler/**/*.hpp", "plan/*.py", "runtime/ops/*.py", "wafer/*.py")
    files = sorted(path for pattern in patterns for path in root.glob(pattern))
    return f"{csrun.__version__}+{digest(*(path.read_bytes() for path in files)):x}"


def cache_folder(compile_dir: Path, inputs: Mapping[str, str]) -> Path:
    return compile_dir / f"cs_{digest(json.dumps(inputs, sort_keys=True))}"


def is_intact(folder: Path) -> bool:
    if not folder.exists():
        return False
    if not (intact := _matches_checksums(folder)):
        log.warning("%s is damaged, so it is compiled again.", folder)
    return intact


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield a folder that becomes `folder` once it is complete, unless another job got there first."""
    draft = folder.with_name(_draft_name())
    try:
        with writing_to(folder.parent):
            draft.mkdir(parents=True)
            with locks.exclusively(draft):
                yield draft
                (draft / _CHECKSUMS_FILE).write_text(json.dumps(_checksums(draft), indent=1))
                _publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class ProgramFolders:
    """Where one compile's programs lie. Once the cache is full, further ones go to a folder of this job."""

    def __init__(self, compiled: Path) -> None:
        self._compiled = compiled
        self._own = program_folder(compiled, 0).with_name(_draft_name())  # cleared if the job is killed
        self._lock = ExitStack()

    def find(self, key: int) -> Path:
        own = self._own / str(key)
        return own if own.exists() else program_folder(self._compiled, key)

    def place(self, key: int) -> Path:
        """Where to build programs that are missing or damaged."""
        if (folder := self.find(key)).exists() or len(list(folder.parent.glob("[0-9]*"))) < MAX_PROGRAMS:
            return folder
        if not self._own.exists():
            with writing_to(folder.parent):
                self._own.mkdir()
                self._lock.enter_context(locks.exclusively(self._own))
        return self._own / str(key)

    def discard(self, key: int) -> None:
        """This job is done with these programs. Those in the cache stay."""
        shutil.rmtree(self._own / str(key), ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._own, ignore_errors=True)
        self._lock.close()


def clear_leftovers(compile_dir: Path) -> None:
    """On a shared file system, a lock on a folder may be seen only on the machine that took it."""
    for place in (".", "cs_*/programs"):
        with suppress(OSError):
            leftovers.clear(compile_dir.glob(f"{place}/.building-{_machine()}-*"))
            leftovers.clear(compile_dir.glob(f"{place}/.building-*"), trust_locks=False)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write the compile's files in {folder}: {error.strerror or error}. "
            "Give --compile_dir a folder that you may write to and that has room."
        ) from None


def explain_miss(compile_dir: Path, inputs: Mapping[str, str]) -> str:
    """How the inputs differ from those of the nearest earlier compile."""
    if cache_folder(compile_dir, inputs).exists():
        return "the cached compile is damaged"
    candidates = []
    for path in compile_dir.glob(f"cs_*/{INPUTS_FILE}"):
        with suppress(OSError, ValueError, TypeError, RecursionError):
            earlier = dict(json.loads(path.read_bytes()))
            changed = [name for name in inputs if earlier.get(name) != inputs[name]]
            if changed and "mode" not in changed:
                candidates.append((len(changed), -path.stat().st_mtime, path.parent.name, changed, earlier))
    if not candidates:
        return f"there is no earlier {inputs['mode']} compile in {compile_dir}"
    *_, name, changed, earlier = min(candidates)
    if "graph" in changed and {"batch", "precision"} & set(changed):
        changed.remove("graph")
    changes = (
        "the model's graph" if key == "graph" else f"{key} ({earlier.get(key)} -> {inputs[key]})"
        for key in changed
    )
    return f"changed since {name}: {', '.join(changes)}"


def _publish(draft: Path, folder: Path) -> None:
    """A damaged folder is mended file by file, with its checksums last. Its other programs stay."""
    if not folder.is_dir():
        with suppress(OSError):
            folder.unlink()
    try:
        draft.rename(folder)
        return
    except OSError:
        if not folder.is_dir():
            raise
    if _matches_checksums(folder):
        return
    for name in {path.name for path in _checked_files(folder)} - {path.name for path in draft.iterdir()}:
        with suppress(OSError):
            (folder / name).unlink()
    for path in sorted(draft.iterdir(), key=lambda path: path.name == _CHECKSUMS_FILE):
        target = folder / path.name
        if path.is_dir():
            _publish(path, target)
        else:
            if target.is_dir():
                shutil.rmtree(target, ignore_errors=True)
            path.replace(target)


def _draft_name() -> str:
    return f".building-{_machine()}-{secrets.token_hex(8)}"


@cache
def _machine() -> str:
    """The same in every container on it, unlike the host's name."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return secrets.token_hex(4)


def _matches_checksums(folder: Path) -> bool:
    try:
        return json.loads((folder / _CHECKSUMS_FILE).read_bytes()) == _checksums(folder)
    except (OSError, ValueError, RecursionError):
        return False


def _checked_files(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if path.is_file() and path.suffix not in _FOR_READERS)
    return [path for path in files if path.name != _CHECKSUMS_FILE and not path.name.startswith(".")]


def _checksums(folder: Path) -> dict[str, int]:
    return {path.name: digest(path.read_bytes()) for path in _checked_files(folder)}
