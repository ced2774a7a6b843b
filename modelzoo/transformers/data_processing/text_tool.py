"""What the commands that turn text into BERT's data share."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from csrun.errors import UserError
from modelzoo.transformers.data_processing.documents import find_files
from modelzoo.transformers.data_processing.text_to_hdf5 import _count as count
from modelzoo.transformers.data_processing.text_to_hdf5 import _encoding as encoding
from modelzoo.transformers.data_processing.text_to_hdf5 import _fraction as fraction
from modelzoo.transformers.data_processing.text_to_hdf5 import _in_groups as in_groups

__all__ = ["add_text_flags", "count", "find_inputs", "fraction", "in_groups", "run_tool"]


def run_tool(work: Callable[[], None]) -> None:
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to tidy up
    try:
        work()
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--output_dir", type=Path, required=True, metavar="DIR")
    flag("--format", type=str.lower, choices=["text", "jsonl"], help="default: by each file's suffix")
    flag("--jsonl_key", default="text", metavar="KEY", help="the key that holds a document; default: text")
    flag("--encoding", type=encoding, default="utf-8", help="default: utf-8")
    flag("--force", action="store_true", help="replace the data set in DIR")


def find_inputs(inputs: Sequence[Path]) -> tuple[list[Path], int]:
    """The files, and their size in all."""
    try:
        files = find_files([path.expanduser() for path in inputs])
        return files, sum(path.stat().st_size for path in files)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
