"""What follows an in-place run: undoing it, or making it final."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvaudit.api.options import PathLike
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.phases import HALFWAY, Phase
from kvaudit.files.walk import walk
from kvaudit.migration.in_place import Restoration, Transaction
from kvaudit.migration.journal import Journal
from kvaudit.migration.lock import locked
from kvaudit.migration.runs import clear_litter, runs_of

_NOTHING_IS_LOST = (
    "Nothing is lost: once that is mended, repeat the command, or run `kvaudit rollback`"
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
    root = Path(target)
    with locked(root, exclusive=True) as descriptor, resumable(root):
        runs = [run for run in runs_of(root) if run.phase is not Phase.DISPLACED]
        if any(run.phase is Phase.PURGING for run in runs):
            raise InputError(f"{root}: is past the point of no return; repeat `kvaudit purge`")
        if not runs:
            clear_litter(root)
            raise InputError(f"{root}: has no in-place run to roll back, or it has been purged")
        *earlier, latest = runs
        if latest.phase.is_litter:  # it had not begun, or its rollback had all but ended
            clear_litter(root)
            return RollbackResult(str(root), 0, len(earlier))
        with closing(Journal(latest)) as journal:
            restoration = Transaction(latest, journal, descriptor).roll_back()
    return RollbackResult(str(root), restoration.restored, len(earlier), (*_notes(restoration),))


def purge(target: PathLike) -> PurgeResult:
    """Deletes the quarantine and the journals. No rollback is possible afterwards."""
    root, files, size = Path(target), 0, 0
    with locked(root, exclusive=True), resumable(root, "Once that is mended, purge again"):
        runs = runs_of(root)
        if any(run.phase.is_midway for run in runs):
            raise InputError(f"{HALFWAY.format(root)} A purge now would delete sound entries")
        for run in runs:
            for file in walk(Path(run.enter(Phase.PURGING).path)):
                if "/" in file.name:  # on a shelf, and so not the journal
                    files, size = files + 1, size + max(file.size, 0)
        clear_litter(root)
    return PurgeResult(str(root), len(runs), files, size)


@contextmanager
def resumable(root: Path, advice: str = _NOTHING_IS_LOST) -> Iterator[None]:
    """Words a failure of the disk. The error's own text names a file, which can hold a salt."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else type(error).__name__
        raise OperationFailed(f"{root}: {cause}. {advice}") from None


def _notes(restoration: Restoration) -> Iterator[str]:
    if restoration.interference:
        yield f"Files that something else has changed since the audit: {restoration.interference}."
    if restoration.displaced:
        yield (
            "Files that stay in the quarantine, as others have their names now: "
            f"{restoration.displaced:,}. `kvaudit purge` deletes them."
        )
