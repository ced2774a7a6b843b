"""The state directory, which holds the job records. It is private to a user, or shared like /tmp."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.job.record import Record
from csrun.launch.site.file import Site
from csrun.user_input.files import expanded

STATE_DIR_VARIABLE = "CSRUN_STATE_DIR"
_JOB_ID = re.compile(r"wsjob-[a-z0-9]{22}")


def find_state_dir(site: Site) -> Path:
    xdg = os.environ.get("XDG_STATE_HOME", "")
    default = f"{xdg}/csrun" if xdg.startswith("/") else "~/.local/state/csrun"
    name = os.environ.get(STATE_DIR_VARIABLE) or site.state_dir or default
    return expanded(name).absolute()


def make_state_dir(site: Site) -> Path:
    folder = find_state_dir(site)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _job_folders(state_dir: Path) -> list[Path]:
    try:
        return [folder for folder in state_dir.iterdir() if _JOB_ID.fullmatch(folder.name)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UserError(
            f"Cannot read the job records in {state_dir}: {error.strerror}. "
            f"Mend its permissions, or name another folder with state_dir or {STATE_DIR_VARIABLE}."
        ) from None


def read_records(state_dir: Path, warn: Callable[[str], None], ended_since: float = math.inf) -> list[Record]:
    """Return the records of unfinished jobs and of those that ended after `ended_since`, oldest first.

    Older jobs are skipped by their folder's modification time, so a few of them may be included.
    """
    records = []
    for folder in _job_folders(state_dir):
        try:
            if os.access(folder / "launcher", os.F_OK) or folder.lstat().st_mtime >= ended_since:
                records.append(Record.read(folder))
        except FileNotFoundError:
            pass
        except UserError as error:
            warn(str(error))
    return sorted(records, key=lambda record: record.submitted)


def find_record(state_dir: Path, name: str) -> Record:
    """Find a job by its id or a unique prefix of it, with or without the leading "wsjob-"."""
    prefix = "wsjob-" + name.strip().lower().removeprefix("wsjob-")
    found = [folder for folder in _job_folders(state_dir) if folder.name.startswith(prefix)]
    if len(found) > 1 or prefix == "wsjob-":
        raise UserError(f"{name!r} does not single out a job. Give more of its id.")
    try:
        return Record.read(found[0])
    except (IndexError, FileNotFoundError):
        raise UserError(
            f"There is no job {name} in {state_dir}. `csctl get jobs -a` lists those that there are; "
            "give csctl the same site file as the launcher."
        ) from None
