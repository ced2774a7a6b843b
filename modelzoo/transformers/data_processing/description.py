"""The data_params.json of a data set of text files: BERT's, its classifier's or T5's."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from csrun.errors import UserError
from modelzoo.transformers.data_processing.hdf5_layout import PARAMS_FILE

VERSION = 1


def describe(folder: Path, **facts: Any) -> None:
    (folder / PARAMS_FILE).write_text(json.dumps({"version": VERSION, **facts}, indent=2) + "\n")


def check_version(folder: Path) -> None:
    """Data that csrun did not write has no such file, or another program's."""
    with suppress(OSError, ValueError, AttributeError):
        if (version := json.loads((folder / PARAMS_FILE).read_bytes()).get("version", VERSION)) != VERSION:
            raise UserError(
                f"{folder} has data of version {version}, but this csrun reads {VERSION}. Upgrade it."
            )
