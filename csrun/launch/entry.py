"""Where csrun_cpu, csrun_wse and csctl start, before any library is imported."""

import gc
import os
import site
import sys

from csrun.errors import UserError


def main(program: str) -> int:
    gc.set_threshold(200_000)  # collecting slows the imports, but a week of polling a cluster needs it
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
        gc.freeze()  # spares the collection at exit


def _prefer_installed_modules() -> None:
    """Keep a stray yaml.py on PYTHONPATH or in the user's site-packages from breaking the launcher."""
    from csrun.launch.containers.host import installed_for_user

    strays = {os.path.realpath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path}
    if not installed_for_user():
        strays.add(os.path.realpath(site.getusersitepackages()))
    sys.path.sort(key=lambda path: os.path.realpath(path) in strays)
