"""New files and folders that appear whole or not at all, and never in place of something else."""

import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from csrun.errors import UserError


def refuse_existing(*targets: Path) -> None:
    for target in targets:
        if os.path.lexists(target):
            raise UserError(
                f"{target} exists, and is not overwritten. Move it, or give another --output-dir."
            )


def write_new(writers: Mapping[Path, Callable[[Path], object]]) -> None:
    """Each writer makes its file or folder under a hidden name. Then all are renamed."""
    drafts = {target: target.with_name(f".converting-{secrets.token_hex(6)}.tmp") for target in writers}
    try:
        for target, write in writers.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            write(drafts[target])
        refuse_existing(*writers)
        for target, draft in drafts.items():
            draft.rename(target)
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Give an --output-dir that you can write to and that has room."
        ) from None
    finally:
        for draft in drafts.values():
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                draft.unlink()
