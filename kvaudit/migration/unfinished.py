"""What the in-place runs in a folder, above it or below it mean to any other command."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kvaudit.core.changes import CONTROL, HALFWAY, Phase
from kvaudit.core.errors import InputError, KvauditError, NotEnoughEvidence
from kvaudit.migration.journal import runs_of


class Standing(NamedTuple):
    doubts: list[str]
    """Why the folder may be neither the old cache nor the new one."""
    notes: list[str]

    def require_whole(self) -> None:
        if self.doubts:
            raise InputError(self.doubts[0].removesuffix("."))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Half a cache can fail to open in many ways, and each would mislead."""
        try:
            yield
        except KvauditError as error:
            if not self.doubts:
                raise
            raise NotEnoughEvidence(f"{self.doubts[0]}\nAs it stands: {error}") from None


def standing_of(root: Path, nested: Iterable[str] = ()) -> Standing:
    """`nested` are folders in `root` that have runs of their own. Their names can hold salts."""
    standing = Standing(list(_unfinished_above(root)), [])
    places = [(root, str(root)), *((root / name, f"A folder in {root}") for name in nested)]
    for folder, label in places:
        try:
            phases = {run.phase for run in runs_of(folder)}
        except (PermissionError, InputError) as error:
            if folder == root and isinstance(error, InputError):
                raise
            standing.doubts.append(
                f"{label} has a {CONTROL} that cannot be read, so it may be half-migrated."
            )
            continue
        if any(phase.is_midway for phase in phases):
            standing.doubts.append(HALFWAY.format(label))
        elif phases - {Phase.PREPARING, Phase.RESTORED}:
            standing.notes.append(f"{label} holds a quarantine, until `kvaudit purge` empties it.")
    return standing


def _unfinished_above(root: Path) -> Iterator[str]:
    for folder in Path(os.path.realpath(root)).parents if root.is_dir() else ():
        with suppress(OSError, InputError):
            if any(run.phase.is_midway for run in runs_of(folder)):
                yield HALFWAY.format(folder)
