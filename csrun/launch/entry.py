"""The entry point of csrun_cpu, csrun_wse and csctl.

Other modules are imported inside `main`, once sys.path has been put in a safe order.
"""

import gc
import os
import site
import sys
from pathlib import Path

from csrun.errors import UserError


def main(program: str) -> int:
    # Garbage collection slows the imports, so make it rare. It cannot be disabled, since a launcher may poll
    # a cluster for a week.
    gc.set_threshold(200_000)
    try:
        _prefer_installed_modules()
        if program == "csctl":
            from csrun.launch.csctl.commands import csctl

            return csctl(sys.argv[1:])
        from csrun.launch.cli.wrappers import launch

        return launch(program, sys.argv[1:])
    except UserError as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        gc.freeze()  # skips the garbage collection at exit


def installed_for_user() -> bool:
    """Return whether csrun was installed with `pip install --user`."""
    return bool(site.ENABLE_USER_SITE) and any(Path(site.getusersitepackages()).glob("csrun-*.dist-info"))


def _prefer_installed_modules() -> None:
    """Search PYTHONPATH and the user's site-packages last, in case they hold a stray yaml.py or the like."""
    searched_last = {
        os.path.realpath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path
    }
    if not installed_for_user():
        searched_last.add(os.path.realpath(site.getusersitepackages()))
    sys.path.sort(key=lambda path: os.path.realpath(path) in searched_last)
