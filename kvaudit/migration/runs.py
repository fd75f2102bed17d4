"""The in-place runs that a cache remembers. Each is a folder, whose name says how far it got.

Every file that a run touches passes through that folder. So a run is two steps, lifting files out
from their old names and lowering them to their new ones, and a rollback is the same two backwards.
A step is durable before the next begins, and can be repeated from whatever the disk holds.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kvaudit.core.changes import CONTROL
from kvaudit.core.errors import InputError
from kvaudit.core.phases import Phase, parse_run
from kvaudit.files import disk
from kvaudit.files.names import parent

JOURNAL = "journal"
ORIGIN = "origin"
"""An empty file whose status the journal records, to tell whether the cache has been copied."""
_HELD_PER_SHELF = 4096


@dataclass(frozen=True)
class Run:
    root: Path
    number: int
    phase: Phase

    @cached_property
    def name(self) -> str:
        return f"{CONTROL}/{self.number:04}.{self.phase.value}"

    @property
    def path(self) -> str:
        return os.path.join(self.root, self.name)

    def shelves(self, items: int) -> list[str]:
        """The folders that hold its files."""
        return [parent(self.held(first)) for first in range(0, items, _HELD_PER_SHELF)]

    def held(self, item: int) -> str:
        """A bare number, which no engine takes for one of its files."""
        return f"{self.name}/{item // _HELD_PER_SHELF}/{item}"

    def enter(self, phase: Phase) -> Run:
        """Durable on return, even if an earlier process renamed the folder and died."""
        entered = replace(self, phase=phase)
        if entered != self:
            disk.rename(self.path, entered.path)
        disk.sync(os.path.join(self.root, CONTROL))
        return entered


def runs_of(root: Path) -> list[Run]:
    """Oldest first."""
    control = root / CONTROL
    try:
        if not stat.S_ISDIR(os.lstat(control).st_mode):
            raise InputError(f"{control}: is not the folder that kvaudit keeps there; move it")
        with os.scandir(control) as listing:
            names = [(item.name, item.is_dir(follow_symlinks=False)) for item in listing]
    except (FileNotFoundError, NotADirectoryError):
        return []
    runs = []
    for name, is_folder in names:
        if parsed := parse_run(name):
            runs.append(Run(root, *parsed))
            if not is_folder or runs[-1].name != f"{CONTROL}/{name}":
                raise InputError(f"{control / name}: is not a run that kvaudit wrote; move it")
    if len({run.number for run in runs}) < len(runs):
        raise InputError(f"{control}: two runs have one number, as if two copies had been merged")
    return sorted(runs, key=lambda run: run.number)


def clear_litter(root: Path) -> None:
    """Removes what no rollback needs, and the control folder once it is empty."""
    for run in runs_of(root):
        if run.phase.is_litter:
            disk.remove_tree(run.enter(run.phase).path)
    control = os.path.join(root, CONTROL)
    with suppress(FileNotFoundError):
        disk.sync(control)
        if not os.listdir(control):
            disk.rmdir(control)
            disk.sync(str(root))
