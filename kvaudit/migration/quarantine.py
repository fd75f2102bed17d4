"""`rollback` undoes an in-place run, and `purge` makes it final."""

from __future__ import annotations

import os
import stat
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvaudit.core.changes import CONTROL, HALF_MIGRATED, Amount, Phase
from kvaudit.core.errors import InputError
from kvaudit.files.errors import reporting_disk_errors
from kvaudit.files.walk import walk
from kvaudit.migration.in_place import NO_DATA_LOST, RollbackCounts, Transaction
from kvaudit.migration.journal import Journal, Run, delete_obsolete_runs, runs_of
from kvaudit.migration.other_writers import locked


@dataclass(frozen=True)
class RollbackResult:
    target: str
    restored: int
    """Files that were given their old names again."""
    earlier_runs: int
    """In-place runs before this one. Each takes one more rollback."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PurgeResult:
    target: str
    runs: int
    files: int
    bytes: int
    linked: int = 0
    """How many of `files` are still on disk, because they have a hard link elsewhere, or are
    symbolic links."""
    pages: Amount = field(default_factory=Amount)
    """The entries among `files`, as far as their journals could be read."""
    versioned: bool = False
    """Whether the store is a bucket that keeps deleted objects as versions."""


def rollback(target: str | os.PathLike[str]) -> RollbackResult:
    """Undoes the latest in-place run, finished or not. Invalidated entries are served again."""
    root = Path(target)

    def undo(run: Run) -> tuple[int, Iterable[str]]:
        with closing(Journal(run)) as journal:
            counts = Transaction(run, journal, descriptor).roll_back()
        return counts.restored, _notes(counts)

    with locked(root, exclusive=True) as descriptor, reporting_disk_errors(root, NO_DATA_LOST):
        return roll_back_latest(root, str(root), undo)


def roll_back_latest(
    root: Path, label: str, undo: Callable[[Run], tuple[int, Iterable[str]]]
) -> RollbackResult:
    """`root` holds the runs, and is locked. `undo` returns what it restored, and its notes."""
    runs = [run for run in runs_of(root) if run.phase is not Phase.DISPLACED]
    if any(run.phase is Phase.PURGING for run in runs):
        raise InputError(
            f"{label}: cannot be rolled back, because a purge has begun. Run `kvaudit purge` "
            "again to finish it"
        )
    if not runs:
        delete_obsolete_runs(root)
        raise InputError(f"{label}: has no in-place run to roll back, or it has been purged")
    *earlier, latest = runs
    if latest.phase.can_be_deleted:  # it moved no file, or all are back already
        delete_obsolete_runs(root)
        return RollbackResult(label, 0, len(earlier))
    restored, notes = undo(latest)
    return RollbackResult(label, restored, len(earlier), tuple(notes))


def purge(target: str | os.PathLike[str]) -> PurgeResult:
    """Deletes the quarantine and the journals. No rollback is possible afterwards."""
    root = Path(target)
    with (
        locked(root, exclusive=True),
        reporting_disk_errors(root, "Fix the error and run `kvaudit purge` again"),
    ):
        runs = runs_of(root)
        if any(run.phase.is_midway for run in runs):
            raise InputError(f"{HALF_MIGRATED.format(root)} A purge now would delete sound entries")
        if not runs:
            _refuse_wrong_folder(root)
        pages = sum(map(_quarantined_entries, runs), Amount())
        files, size, linked = _count_quarantined([run.enter(Phase.PURGING) for run in runs])
        delete_obsolete_runs(root)
    return PurgeResult(str(root), len(runs), files, size, linked, pages)


def _quarantined_entries(run: Run) -> Amount:
    """An interrupted purge may have deleted the journal. That must not stop the next purge."""
    with suppress(InputError), closing(Journal(run)) as journal:
        return journal.quarantined(run)
    return Amount()


def _count_quarantined(runs: list[Run]) -> tuple[int, int, int]:
    """The files, their bytes, and how many of them also have a name outside the quarantine."""
    files = size = symbolic = 0
    inodes, links = array("Q"), array("Q")
    for run in runs:
        for file in walk(Path(run.path)):
            if "/" in file.name:  # a quarantined file, not the journal
                files, size = files + 1, size + max(file.size, 0)
                status = os.lstat(os.path.join(run.path, file.name))
                symbolic += stat.S_ISLNK(status.st_mode)
                if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                    inodes.append(status.st_ino)
                    links.append(status.st_nlink)
    _, inode, names = np.unique(inodes, return_inverse=True, return_counts=True)
    return files, size, symbolic + int(np.count_nonzero(np.asarray(links) > names[inode]))


def _refuse_wrong_folder(root: Path) -> None:
    """Exit 0 would tell a script that the pages are gone, while a nearby quarantine has them."""
    advice = "Nothing was purged. Name the folder that was changed with --in-place"
    for folder in Path(os.path.realpath(root)).parents:
        if _has_quarantine(folder):
            raise InputError(f"{root} has no quarantine, but {folder} has. {advice}")
    for above, folders, _ in os.walk(root):
        if CONTROL in folders and _has_quarantine(Path(above)):  # its name can hold a salt
            raise InputError(f"{root} has no quarantine, but a folder in it has. {advice}")


def _has_quarantine(folder: Path) -> bool:
    with suppress(OSError, InputError):
        return bool(runs_of(folder))
    return False


def _notes(counts: RollbackCounts) -> Iterator[str]:
    if counts.interference:
        yield f"Files that another process has changed since the audit: {counts.interference}."
    if counts.displaced:
        yield (
            "Files that stay in the quarantine, because newer files now have their names: "
            f"{counts.displaced:,}. `kvaudit purge` deletes them."
        )
