"""The folder that a data set is written to: its split, and the replacing of older text files."""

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
    """The folders to fill, within the output folder."""
    return SPLITS if eval_fraction else [""]


def in_every_split(*patterns: str) -> list[str]:
    return [str(Path(folder, pattern)) for pattern in patterns for folder in ("", *SPLITS)]


def is_held_out(count: int, fraction: Fraction) -> bool:
    """True for that fraction of the numbers from 1 on, evenly spaced."""
    return count * fraction.numerator % fraction.denominator < fraction.numerator


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(output_dir: Path, patterns: Sequence[str], force: bool) -> Iterator[Path]:
    """Yield a hidden folder, whose files then replace those in `output_dir` that match `patterns`.

    Old files go in the order of the patterns and new ones come in the reverse, so a file that marks a
    complete data set should be named first.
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
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_dir) as hidden:
            yield Path(hidden)
            for path in (new := matching(Path(hidden))):
                flush(path)
            for path in older():  # again, as another run may have finished meanwhile
                path.unlink()
            for path in reversed(new):
                (target := output_dir / path.relative_to(hidden)).parent.mkdir(exist_ok=True)
                path.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write to {output_dir}: {error.strerror}.") from None
