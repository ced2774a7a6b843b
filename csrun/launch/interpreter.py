"""The function behind a model folder's run-appliance.py."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from csrun.launch.job_context import STRATEGY_VARIABLE


def run_on_appliance(script: Path) -> NoReturn:
    """Replace this process with `python-ws SCRIPT CSX`, keeping its arguments."""
    options = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word != "-m"]
    os.environ[STRATEGY_VARIABLE] = "weight_streaming"
    os.execv(sys.executable, [sys.executable, *options, str(script), "CSX", *sys.argv[1:]])
