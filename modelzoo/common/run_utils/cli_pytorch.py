"""Reads the command line and the params file, for a run.py that then calls `main` itself."""

import inspect
import os
from pathlib import Path
from typing import Any

from csrun.config.flags import ExtraParsers
from csrun.config.params import read_params
from csrun.trainer.exits import reported_exits

__all__ = ["get_params_from_args"]


def get_params_from_args(
    run_dir: str | os.PathLike[str] | None = None, extra_args_parser_fn: ExtraParsers | None = None
) -> dict[str, Any]:
    """Return the params, with the flags merged into `runconfig`. By default `run_dir` is the caller's."""
    folder = Path(run_dir) if run_dir else Path(inspect.stack(0)[1].filename).parent
    with reported_exits():
        return read_params(folder, extra_args_parser_fn)
