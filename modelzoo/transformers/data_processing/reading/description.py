"""The data_params.json of a data set of text files: BERT's, its classifier's or T5's."""

import json
from pathlib import Path
from typing import Any

from csrun.errors import UserError
from csrun.user_input.files import read_json
from modelzoo.transformers.data_processing.hdf5_layout import PARAMS_FILE

VERSION = 1


def describe(folder: Path, **facts: Any) -> None:
    (folder / PARAMS_FILE).write_text(json.dumps({"version": VERSION, **facts}, indent=2) + "\n")


def check_version(folder: Path) -> None:
    """Data that csrun did not write has no such file, or another program's."""
    try:
        version = read_json(folder / PARAMS_FILE).get("version", VERSION)
    except UserError:
        return
    if version != VERSION:
        raise UserError(
            f"{folder} has data of version {version!r:.20}, but this csrun reads {VERSION}. Upgrade it."
        )
