"""Loads the programs that the compiler wrote, and words their failures."""

import ctypes
import hashlib
import runpy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from csrun.errors import UserError
from csrun.plan.wiring import CONSTANTS_FILE, LIBRARY_FILE, program_file

MAX_COMPILED = 256  # programs whose Python is kept as bytecode
_libraries: dict[bytes, ctypes.CDLL] = {}  # by content, since most shapes of batch have a copy of the same


def load_program(
    folder: Path, stage: int, state: dict[str, Tensor], given: list[Tensor], next_turn: Callable[..., None]
) -> Callable[..., Any]:
    """`given` holds the wiring's totals and stored tensors."""
    path = folder / CONSTANTS_FILE
    constants = torch.load(path, weights_only=True, mmap=True) if path.exists() else {}
    return _run_file(program_file(folder, stage))(state, constants, open_library(folder), given, next_turn)


@lru_cache(MAX_COMPILED)
def _run_file(path: Path) -> Callable[..., Any]:
    return runpy.run_path(str(path))["load"]


def open_library(folder: Path) -> ctypes.CDLL | None:
    path = folder.absolute() / LIBRARY_FILE
    if not path.exists():
        return None
    try:
        digest = hashlib.blake2b(path.read_bytes()).digest()
        if digest not in _libraries:
            _libraries[digest] = ctypes.CDLL(str(path))
        return _libraries[digest]
    except OSError as error:
        raise UserError(
            f"Cannot load the generated code: {error}. Give --compile_dir a folder whose file system "
            "allows programs, or set runconfig.codegen to false."
        ) from None


@contextmanager
def naming_damage(folder: Path) -> Iterator[None]:
    """The coordinator has checked the files, but they can change before a stage reads them."""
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
