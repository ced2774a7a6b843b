"""Every path in a model_dir."""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from csrun.errors import UserError
from csrun.system import leftovers, locks

_CHECKPOINT_NAME = re.compile(r"checkpoint_(\d+)((?:_\d+)*)\.mdl")
_OTHER_MODEL_DIR = "Give --model_dir a folder that you may write to and that has room."


@dataclass(frozen=True)
class ModelDir:
    root: Path

    def folder(self, mode: str) -> Path:
        """Where a mode keeps its events, log and params."""
        return self.root / ("train" if mode.startswith("train") else "eval")

    def log(self, mode: str) -> Path:
        return self.folder(mode) / "run.log"

    def params(self, mode: str) -> Path:
        return self.folder(mode) / f"params_{mode}.yaml"

    @property
    def performance(self) -> Path:
        return self.root / "performance" / "performance.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    def last_run(self, mode: str) -> Path:
        return self.folder(mode) / "last_run.json"

    def trace(self, mode: str) -> Path:
        return self.folder(mode) / "trace.json"

    @property
    def lock(self) -> Path:
        return self.root / ".lock"

    def clear_leftovers(self) -> None:
        """Of the saves and other writes that were killed."""
        for pattern in (".saving-*.tmp", ".writing-*.tmp", "*/.writing-*.tmp"):
            with suppress(OSError):
                leftovers.clear(self.root.glob(pattern))

    def checkpoints(self) -> list[Path]:
        """All of them, oldest first: by step, then by the time in the name."""
        found = {}
        for path in self.root.glob("checkpoint_*.mdl"):
            if match := _CHECKPOINT_NAME.fullmatch(path.name):
                found[path] = [int(match[1]), *map(int, match[2].split("_")[1:])]
        return sorted(found, key=found.__getitem__)

    def new_checkpoint(self, step: int) -> Path:
        """A name that is free and sorts after others of that step, so that no checkpoint is overwritten."""
        path = self.root / f"checkpoint_{step}.mdl"
        if path.exists():
            path = path.with_stem(f"{path.stem}_{time.strftime('%Y%m%d_%H%M%S')}")
        while path.exists():
            path = path.with_stem(f"{path.stem}_1")
        return path


@contextmanager
def writing(path: Path, remedy: str = _OTHER_MODEL_DIR) -> Iterator[None]:
    """Make the file's folder, and word any failure to write the file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from None


def replace_text(path: Path, text: str, remedy: str = _OTHER_MODEL_DIR) -> None:
    """Readers see the old text or the new, never a part."""
    draft = path.with_name(f".writing-{secrets.token_hex(6)}.tmp")  # another job may be writing it too
    with writing(path, remedy):
        try:
            with draft.open("x", encoding="utf-8") as file:
                locks.hold(file.fileno())
                file.write(text)
                file.flush()
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
