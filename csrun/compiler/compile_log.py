"""The log that a compile leaves, also when it fails."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from csrun.compiler.cache import writing_to
from csrun.compiler.ir.graph import Graph
from csrun.compiler.ir.listing import listing
from csrun.errors import UserError

LOG_FILE = "xla_service.log"


class CompileLog:
    def __init__(self, compile_dir: Path) -> None:
        self._compile_dir = compile_dir
        self._notes: deque[str] = deque(maxlen=100)  # each new shape of batch adds some

    def note(self, text: str) -> None:
        self._notes.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")

    def write(self, folder: Path, graph: Graph | None = None) -> Path:
        lines = [*self._notes, "", listing(graph)] if graph else [*self._notes]
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / LOG_FILE).write_text("\n".join([*lines, ""]), encoding="utf-8")
        return folder / LOG_FILE

    @contextmanager
    def written_on_failure(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.note(f"failed: {error}")
            try:
                path = self.write(self._compile_dir / "cs_failed")
            except UserError:
                raise error from None
            raise UserError(f"{error}\nThe compile's log is {path}") from None
