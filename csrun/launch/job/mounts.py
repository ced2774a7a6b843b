"""Mounts: the host folders that a job can see. Each has the same path in the job as on the host."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from csrun.errors import UserError
from csrun.user_input.files import expanded
from csrun.user_input.messages import did_you_mean

FALLBACK_HOME = Path("/run/home")  # the job's HOME if the user's own path cannot be used


@dataclass(frozen=True)
class Mount:
    path: Path  # fully resolved, so that a symbolic link cannot bypass `read_only`
    read_only: bool
    source: str  # the flag or key that asked for it
    links: tuple[tuple[Path, Path], ...] = ()  # (link, target) for each symbolic link in the path as given

    @classmethod
    def of(cls, path: Path, read_only: bool, source: str) -> "Mount":
        return cls(path.resolve(), read_only, source, tuple(_links_in(path.absolute())))

    def __str__(self) -> str:
        return f"{self.path}:ro" if self.read_only else str(self.path)


def parse_mounts(value: str | list[str] | None, source: str, base: Path) -> list[Mount]:
    """Parse `path` and `path:ro` entries, which must exist. Relative paths are relative to `base`."""
    return [_parse_mount(entry, source, base) for entry in _entries(value, base)]


def folders_in(value: str | list[str] | None, base: Path) -> list[Mount]:
    """Like `parse_mounts`, but the folders need not exist."""
    return [Mount.of(*_split_mode(entry, base), "") for entry in _entries(value, base)]


def combine(requested: Iterable[Mount], implied: Iterable[Mount]) -> tuple[Mount, ...]:
    """Merge mounts into one for each path, sorted so that parents come first.

    If a path is requested twice, read-only wins. An implied mount that lies inside another mount keeps that
    mount's mode, and only contributes its links.
    """
    mounts: dict[Path, Mount] = {}

    def add(mount: Mount) -> None:
        first = mounts.get(mount.path, mount)
        winner = mount if mount.read_only and not first.read_only else first
        mounts[mount.path] = replace(winner, links=tuple(dict.fromkeys(first.links + mount.links)))

    for mount in requested:
        add(mount)
    for mount in implied:
        outer = next((mounts[path] for path in (mount.path, *mount.path.parents) if path in mounts), None)
        add(replace(outer, links=mount.links) if outer else mount)
    return tuple(mounts[path] for path in sorted(mounts))


def is_inside(path: Path, mounts: Iterable[Mount]) -> bool:
    return any(path.is_relative_to(mount.path) for mount in mounts)


def _entries(value: str | list[str] | None, base: Path) -> list[str]:
    if isinstance(value, str):
        is_one_name = "," in value and os.path.lexists(_split_mode(value, base)[0])
        value = [value] if is_one_name else [entry.strip() for entry in value.split(",")]
    return [entry for entry in value or () if entry]


def _split_mode(entry: str, base: Path) -> tuple[Path, bool]:
    mode = entry[-3:].lower()
    name = entry[:-3] if mode in (":ro", ":rw") and len(entry) > 3 else entry
    return base / expanded(name), mode == ":ro"


def _parse_mount(entry: str, source: str, base: Path) -> Mount:
    path, read_only = _split_mode(entry, base)
    try:
        path.stat()
    except FileNotFoundError:
        raise UserError(f"{source}: {path} does not exist.{_remedy(path)}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{source}: cannot mount {entry!r}: {getattr(error, 'strerror', error)}.") from None
    mount = Mount.of(path, read_only, source)
    if mount.path == Path("/dev") or mount.path.is_relative_to("/proc"):
        raise UserError(f"{source}: {path} cannot be mounted, since a job has its own. Leave it out.")
    return mount


def _remedy(missing: Path) -> str:
    """Guess why a path is missing, and return a sentence that says how to fix it."""
    try:
        neighbours = [str(path.name) for path in missing.parent.iterdir()]
    except OSError:
        neighbours = []
    if ":" in str(missing):
        return " Write a mount as PATH or PATH:ro; it has the same path inside as outside."
    if name := next((name for name in neighbours if name.startswith(f"{missing.name},")), None):
        return f" Commas separate mounts, so give {missing.parent / name} a flag or list entry of its own."
    return did_you_mean(missing.name, neighbours) or " Create it, or correct the name."


def _links_in(path: Path) -> list[tuple[Path, Path]]:
    links = []
    reached = Path("/")
    for name in path.parts[1:]:
        step = reached / name
        if step.is_symlink():
            links += [(step, step.resolve()), *_links_in(reached / step.readlink())]
        reached = step.resolve()
    return links
