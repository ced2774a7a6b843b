"""Find and import the files that register things."""

import importlib
from pathlib import Path

_ZOO = Path(__file__).parents[1]


class Folders:
    def add(self, kind: str, folder: Path) -> None:
        raise NotImplementedError

    def import_own(self) -> None:
        pass

    def import_zoo(self) -> None:
        for pattern in ("losses/*.py", "**/model.py", "**/data.py", "**/*[pP]rocessor*.py"):
            for file in sorted(_ZOO.glob(pattern)):
                if file.stem != "__init__":
                    importlib.import_module(".".join(file.relative_to(_ZOO.parent).with_suffix("").parts))
