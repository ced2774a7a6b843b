"""The folder that a data set is written to: its train and eval splits, and replacing its old files."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from csrun.errors import UserError

SPLITS = ("train", "eval")
VOCABULARY_FILE = "vocab.txt"


def split_names(eval_fraction: Fraction) -> Sequence[str]:
    """Return the subfolders to write. Without an eval split, "" stands for the output folder itself."""
    return SPLITS if eval_fraction else [""]


def in_every_split(*patterns: str) -> list[str]:
    return [str(Path(folder, pattern)) for pattern in patterns for folder in ("", *SPLITS)]


def split_index(number: int, eval_fraction: Fraction) -> int:
    """Return 1 (eval) for an evenly spaced `eval_fraction` of the numbers from 1, and otherwise 0 (train)."""
    is_eval = number * eval_fraction.numerator % eval_fraction.denominator < eval_fraction.numerator
    return 1 if is_eval else 0


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(output_dir: Path, patterns: Sequence[str], force: bool) -> Iterator[Path]:
    """Yield a staging folder. On success, its files replace those in `output_dir` that match `patterns`.

    Old files are deleted in the order of the patterns, and new ones are moved in the reverse order. So list
    first the file that marks a data set as complete.
    """

    def matching(folder: Path) -> list[Path]:
        return [path for pattern in patterns for path in sorted(folder.glob(pattern))]

    def older() -> list[Path]:
        if (paths := matching(output_dir)) and not force:
            raise UserError(
                f"{output_dir} already holds data, such as {paths[0]}. Choose another folder, or replace it "
                "with --force."
            )
        return paths

    try:
        older()
        output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_dir) as staging:
            yield Path(staging)
            for path in (new := matching(Path(staging))):
                flush(path)
            for path in older():  # again, as another run may have finished meanwhile
                path.unlink()
            for path in reversed(new):
                (target := output_dir / path.relative_to(staging)).parent.mkdir(exist_ok=True)
                path.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write to {output_dir}: {error.strerror}.") from None
