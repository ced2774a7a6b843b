"""Loads lm-eval's tasks by name or from YAML files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import expanded
from csrun.user_input.messages import did_you_mean


def load_tasks(wanted: Sequence[str], folders: Sequence[Path]) -> tuple[TaskManager, list[Any]]:
    """Load the tasks and groups with their data. `folders` are searched for further task names."""
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"--include_path {folder}: there is no such folder.{mount_hint(folder)}")
    manager = TaskManager(include_path=list(folders), include_defaults=False)
    if not all(word in manager.all_subtasks or _is_single_task_file(word) for word in wanted):
        manager = TaskManager(include_path=list(folders))  # listing lm-eval's own tasks is slow
    found: dict[str, Any] = {}
    members: set[str] = set()
    for name in dict.fromkeys(match for word in wanted for match in _matches(word, manager)):
        try:
            loaded = manager.load([name])
        except Exception as error:  # YAML, templates, data sets and the hub each raise their own errors
            cause = " ".join(str(error.__cause__ or error).split())
            raise UserError(
                f"Cannot load the task {name} ({type(error).__name__}: {cause})\nCheck its keys, and that "
                "its data can be reached. Relative paths start from the working directory."
            ) from None
        if any(getattr(task, "UNSAFE_CODE", False) for task in loaded["tasks"].values()):
            raise UserError(
                f"The task {name} would run code that the model writes. To allow that, convert the "
                "checkpoint to Hugging Face and use lm-eval's own command."
            )
        found |= loaded["tasks"] | loaded["groups"]
        members.update(*loaded["group_map"].values())
    return manager, [task for name, task in found.items() if name not in members]


def _is_single_task_file(word: str) -> bool:
    try:
        return b"group" not in expanded(word).read_bytes()
    except OSError:
        return False


def _matches(word: str, manager: TaskManager) -> list[str]:
    if names := manager.match_tasks([word]) or manager.match_tasks([word.lower()]):
        return names
    if (path := expanded(word)).is_file():
        return [str(path)]
    hint = " To use the tasks in that folder by name, give it as --include_path." if path.is_dir() else ""
    hint = hint or did_you_mean(word, manager.all_tasks) or " `lm-eval ls tasks` lists the names."
    raise UserError(f"--tasks: {word} is neither the name of a task nor a file.{hint}")
