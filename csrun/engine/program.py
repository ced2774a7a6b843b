"""Loads the programs that the compiler wrote, and words their failures."""

import ctypes
import runpy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from csrun.errors import UserError
from csrun.plan.wiring import CONSTANTS_FILE, LIBRARY_FILE, program_file


def load_program(
    folder: Path, stage: int, state: dict[str, Tensor], given: list[Tensor], next_turn: Callable[..., None]
) -> Callable[..., Any]:
    """`given` holds the wiring's totals and stored tensors."""
    path = folder / CONSTANTS_FILE
    constants = torch.load(path, weights_only=True, mmap=True) if path.exists() else {}
    load = runpy.run_path(str(program_file(folder, stage)))["load"]
    return load(state, constants, open_library(folder), given, next_turn)


def open_library(folder: Path) -> ctypes.CDLL | None:
    path = folder.absolute() / LIBRARY_FILE
    try:
        return ctypes.CDLL(str(path)) if path.exists() else None
    except OSError as error:
        raise UserError(
            f"Cannot load the generated code: {error}. Give --compile_dir a folder whose file system "
            "allows programs, or set runconfig.codegen to false."
        ) from None


@contextmanager
def naming_damage(folder: Path) -> Iterator[None]:
    """The chief has checked the files, but they can change before a stage reads them."""
    try:
        yield
    except (OSError, SyntaxError, ValueError, KeyError, RuntimeError) as error:
        raise UserError(
            f"Cannot load the programs in {folder}: {type(error).__name__}: {error}. "
            "Run the job again; it compiles what is damaged afresh."
        ) from None


@contextmanager
def naming_the_models_line(stage: int) -> Iterator[None]:
    """Each line of a program ends with the line of the model that it came from."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.line or "" for frame in frames if Path(frame.filename).name == f"stage_{stage}.py"]
        if lines and "  # " in lines[-1]:
            place = lines[-1].partition("  # ")[2][1:-1]
            raise UserError(
                f"The model failed at {place}, in stage {stage}. {type(error).__name__}: {error}"
            ) from None
        raise
