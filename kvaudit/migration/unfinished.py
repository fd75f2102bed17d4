"""Finds unfinished in-place runs in a folder, its parents and its subfolders."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvaudit.core.changes import CONTROL, HALF_MIGRATED, Phase
from kvaudit.core.errors import InputError, KvauditError, NotEnoughEvidence
from kvaudit.core.findings import Notice
from kvaudit.files.errors import reporting_disk_errors
from kvaudit.migration.in_place import NO_DATA_LOST
from kvaudit.migration.journal import runs_of


def in_place_run_notices(root: Path, nested: Iterable[str] = ()) -> tuple[Notice, ...]:
    """A doubt for each run that may be unfinished, and a note for each quarantine.

    `nested` lists the folders in `root` that have runs of their own. No notice names them, because
    a name can hold a salt.
    """
    notices = list(_unfinished_in_parents(root))
    places = [(root, str(root)), *((root / name, f"A folder in {root}") for name in nested)]
    for folder, label in places:
        try:
            phases = {run.phase for run in runs_of(folder)}
        except (PermissionError, InputError) as error:
            if folder == root and isinstance(error, InputError):
                raise
            text = f"{label} has a {CONTROL} that cannot be read, so it may be half-migrated."
            notices.append(Notice("unreadable-journal", text, is_doubt=True))
            continue
        if any(phase.is_midway for phase in phases):
            notices.append(_half_migrated(label))
        elif phases - {Phase.PREPARING, Phase.RESTORED}:
            text = f"{label} holds a quarantine from an in-place run. `kvaudit purge` deletes it."
            notices.append(Notice("quarantine", text))
    return tuple(notices)


def refuse_if_half_migrated(root: Path, nested: Iterable[str] = ()) -> None:
    with reporting_disk_errors(root, NO_DATA_LOST):
        notices = in_place_run_notices(root, nested)
    if doubt := _first_doubt(notices):
        raise InputError(doubt.removesuffix("."))


@contextmanager
def blaming_unfinished_run(notices: Iterable[Notice]) -> Iterator[None]:
    """Names an unfinished run ahead of any error, because it is the likely cause.

    `notices` come from `in_place_run_notices`.
    """
    try:
        yield
    except KvauditError as error:
        if doubt := _first_doubt(notices):
            raise NotEnoughEvidence(f"{doubt}\nThe error was: {error}") from None
        raise


def _first_doubt(notices: Iterable[Notice]) -> str | None:
    return next((notice.text for notice in notices if notice.is_doubt), None)


def _unfinished_in_parents(root: Path) -> Iterator[Notice]:
    for folder in Path(os.path.realpath(root)).parents if root.is_dir() else ():
        with suppress(OSError, InputError):
            if any(run.phase.is_midway for run in runs_of(folder)):
                yield _half_migrated(folder)


def _half_migrated(place: object) -> Notice:
    return Notice("half-migrated", HALF_MIGRATED.format(place), is_doubt=True)
