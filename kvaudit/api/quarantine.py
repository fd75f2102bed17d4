"""What follows an in-place run: undoing it, or making it final."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvaudit.api.options import PathLike
from kvaudit.core.changes import CONTROL
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.migration.in_place import Transaction
from kvaudit.migration.journal import Journal
from kvaudit.migration.lock import locked
from kvaudit.migration.runs import JOURNAL, Phase, clear_litter, runs_of
from kvaudit.stores.walk import walk

HALFWAY = (
    "{} is half-migrated: an in-place run, or its rollback, was interrupted or is still going on. "
    "Repeat that command, or run `kvaudit rollback`."
)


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


def rollback(target: PathLike) -> RollbackResult:
    """Undoes the latest in-place run, finished or not. What it invalidated is reachable again."""
    root, restored, notes = Path(target), 0, []
    with locked(root, exclusive=True) as descriptor, resumable(root):
        runs = [run for run in runs_of(root) if run.phase is not Phase.DISPLACED]
        is_bare = os.path.isdir(root / CONTROL) and not runs_of(root)
        if not (runs or is_bare) or any(run.phase is Phase.PURGING for run in runs):
            raise InputError(f"{root}: has no in-place run to roll back, or it has been purged")
        if is_bare or runs[-1].phase.is_litter:
            clear_litter(root)
        else:
            with closing(Journal(runs[-1])) as journal:
                restored, displaced, changed = Transaction(
                    runs[-1], journal, descriptor
                ).roll_back()
            if changed:
                notes.append(f"Files that something else has changed since the audit: {changed}.")
            if displaced:
                notes.append(
                    f"Files that stay in the quarantine, as others have their names now: "
                    f"{displaced:,}. `kvaudit purge` deletes them."
                )
    return RollbackResult(str(root), restored, len(runs[:-1]), tuple(notes))


def purge(target: PathLike) -> PurgeResult:
    """Deletes the quarantine and the journals. No rollback is possible afterwards."""
    root, files, size = Path(target), 0, 0
    with locked(root, exclusive=True), resumable(root):
        runs = runs_of(root)
        if any(run.phase.is_midway for run in runs):
            raise InputError(f"{HALFWAY.format(root)} A purge now would delete sound entries")
        for run in runs:  # oldest first, so that whatever remains can still be rolled back
            for file in walk(Path(run.enter(Phase.PURGING).path)):
                files, size = (
                    (files, size) if file.name == JOURNAL else (files + 1, size + file.size)
                )
        clear_litter(root)
    return PurgeResult(str(root), len(runs), files, size)


@contextmanager
def resumable(root: Path) -> Iterator[None]:
    """Words a failure of the disk. The error's own text names a file, which can hold a salt."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else type(error).__name__
        raise OperationFailed(
            f"{root}: {cause}. Nothing is lost: once that is mended, repeat the command, or run "
            "`kvaudit rollback`"
        ) from None


def remarks_on(root: Path) -> tuple[list[str], list[str]]:
    """The doubts and the notes that a cache's runs give rise to."""
    try:
        phases = [run.phase for run in runs_of(root)]
    except PermissionError:
        return [f"{root / CONTROL} cannot be read, so an in-place run may be unfinished."], []
    if any(phase.is_midway for phase in phases):
        return [HALFWAY.format(root)], []
    if not all(phase.is_litter for phase in phases):
        return [], [f"{root / CONTROL} holds a quarantine, until `kvaudit purge` empties it."]
    return [], []
