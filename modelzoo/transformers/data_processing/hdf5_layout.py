"""A folder in the GPT HDF5 layout: its *.h5 files and the data_params.json that describes them."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import read_json
from csrun.user_input.validation import validate

FEATURES = ("input_ids", "attention_mask", "labels")
VSL_FEATURES = (*FEATURES, "attention_span", "position_ids")
PARAMS_FILE = "data_params.json"
VERSION = 1


class FileRecord(BaseModel):
    n_examples: int
    max_token_id: int


class DataParams(BaseModel):
    """The keys of data_params.json that reading needs. Other tools write only the lists of features."""

    model_config = ConfigDict(extra="allow")

    version: Literal[1] | None = None
    complete: bool = True
    files: dict[str, FileRecord] | None = None
    features: list[str] | None = None
    data_0_features: list[str] | None = None

    def rows(self, default: Sequence[str]) -> dict[str, list[str]]:
        """Map the name of each HDF5 dataset to the features in its rows."""
        if self.features or not self.data_0_features:
            return {"data": self.features or list(default)}
        rows: dict[str, list[str]] = {}
        while isinstance(names := getattr(self, f"data_{len(rows)}_features", None), list):
            rows[f"data_{len(rows)}"] = [name if isinstance(name, str) else "?" for name in names]
        return rows


def data_files(folder: Path) -> list[Path]:
    """List the *.h5 files. Skip hidden ones, since macOS adds a "._" file beside each that it copies."""
    return sorted(path for path in folder.iterdir() if path.suffix.lower() == ".h5" and path.name[0] != ".")


def read_folder(folder: Path, features: Sequence[str] = FEATURES) -> tuple[list[Path], DataParams]:
    """Return a folder's data files and its data_params.json, after checking that they agree."""
    try:
        paths = data_files(folder)
    except FileNotFoundError:
        paths = []
    except NotADirectoryError:
        raise UserError(
            f"{folder} is not a folder. Set data_dir to the folder that holds the *.h5 files."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from None
    if not paths:
        raise _no_data(folder)
    params = _read_params(folder / PARAMS_FILE, features)
    if not params.complete:
        raise UserError(f"The writing of {folder} was interrupted. Make the data set again, with --force.")
    if params.files is not None and (mismatched := params.files.keys() ^ {path.name for path in paths}):
        name = min(mismatched)
        fault = "is missing" if name in params.files else "is not part of the data set in its folder"
        raise UserError(
            f"{folder / name} {fault}. Make the data set again or, if you changed it on purpose, "
            f"delete {folder / PARAMS_FILE}."
        )
    return paths, params


def _read_params(path: Path, features: Sequence[str]) -> DataParams:
    if not os.path.lexists(path):
        return DataParams()
    params = validate(DataParams, read_json(path, "Copy it again, or delete it."), str(path))
    if not params.version:
        params.files, params.complete = None, True
    names = [name for row in params.rows(features).values() for name in row]
    if sorted(names) != sorted(features):
        remedies = {frozenset(FEATURES): " Remove use_vsl.", frozenset(VSL_FEATURES): " Set use_vsl: true."}
        raise UserError(
            f"{path} lists the features {', '.join(names):.200}, but the model takes {', '.join(features)}."
            + remedies.get(frozenset(names), "")
        )
    return params


def _no_data(folder: Path) -> UserError:
    script = Path(__file__).parents[1] / "pytorch/gpt2/prepare_data.py"
    script = Path(script.name) if script.parent == Path.cwd() else script
    command = ["python", str(script), "YOUR_TEXT_FILES", "--output_dir"]
    is_split = folder.name in ("train", "eval")
    command += [str(folder.parent), "--eval_fraction", "0.05"] if is_split else [str(folder)]
    inner = sorted({str(path.parent) for path in folder.glob("[!.]*/*.h5")})
    return UserError(
        f"There are no *.h5 files in {folder.absolute()}.{mount_hint(folder)}\n"
        f"Set data_dir to a folder of them{f', such as {inner[-1]}' if inner else ''}, "
        "or make them from text with one of:\n"
        f"  {shlex.join(command)}  # byte tokens\n"
        f"  {shlex.join(command)} --tokenizer openai-community/gpt2 --max_sequence_length 1024"
    )
