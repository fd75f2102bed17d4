"""Describes the changes that a migration makes to a folder, and the phases of an in-place run.

File names are relative to the folder, and use `/`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from kvaudit.core.progress import Stage, tracked

CONTROL = ".kvaudit"
"""kvaudit's own subfolder in a cache, for journals and quarantines. It holds no live entry."""

HALF_MIGRATED = (
    "{} is half-migrated: an in-place run, or its rollback, was interrupted or is still going on. "
    "Run that command again, or run `kvaudit rollback`."
)

_INODE_BITS = 27
_PRIME = (1 << 36) - 5


class Move(NamedTuple):
    """What happens to one existing file."""

    name: str
    new_name: str | None
    """None if the file is dropped from the cache. Equal to `name` if it is kept unchanged."""
    stamp: int | None = None
    """The file's `file_stamp` at the audit. A different stamp means that it has changed since.

    In a store, only entries have one.
    """


class NewFile(NamedTuple):
    """A file that the migration writes, such as a new index."""

    name: str
    chunks: Callable[[], Iterable[bytes | memoryview]]
    like: str | None = None
    """The existing file whose mode it gets. Without one, only its owner can read it."""
    size: int = 0
    """An estimate, in bytes."""


@dataclass(frozen=True)
class Amount:
    """Some entries, and the bytes of their pages. Temporary files and metadata do not count."""

    entries: int = 0
    bytes: int = 0

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.entries + other.entries, self.bytes + other.bytes)


@dataclass(frozen=True)
class Changes:
    root: Path
    moves: Callable[[], Iterable[Move]]
    """Yields a move for every file and symbolic link under `root`. It can be called repeatedly."""
    new_files: Sequence[NewFile] = ()
    """In the order of writing. If one replaces an existing file, that file's move drops it."""
    indivisible: bool = False
    """Whether the files are only usable together. If so, one changed file fails the migration."""
    count: int | None = None
    """The number of moves, for the progress bar."""
    dropped: Amount = Amount()
    """The entries that are not carried."""
    body_of: Callable[[str], str | None] | None = None
    """For a store of pairs: see `Layout.body_of`."""

    def tracked_moves(self, title: str) -> Iterable[Move]:
        return tracked(self.moves(), Stage(title, "files", self.count))

    def tracked_new_files(self) -> Iterable[NewFile]:
        stage = Stage("Writing", "bytes", sum(file.size for file in self.new_files))
        return tracked(self.new_files, stage, lambda file: file.size)


def file_stamp(status: os.stat_result) -> int:
    """63 bits that change when a file is replaced or rewritten, and survive a rename or a link."""
    contents = (status.st_size * 0xBF58476D1CE4E5B9 + status.st_mtime_ns) % _PRIME
    return contents << _INODE_BITS | status.st_ino % ((1 << _INODE_BITS) - 1)


def same_stamp(first: Any, second: Any, *, is_copy: bool) -> Any:
    """Compares two stamps, or two arrays of them. In a copied cache, inodes are ignored."""
    return (first ^ second) >> (_INODE_BITS * is_copy) == 0


class Phase(Enum):
    """How far an in-place run has got. The name of the run's folder ends with the value."""

    PREPARING = "preparing"
    """The journal is still being written, and the cache is untouched."""
    WITHDRAWING = "withdrawing"
    """Files are moving from their old names into the run's folder."""
    PLACING = "placing"
    """Files are moving from the run's folder to their new names. The rest are the quarantine."""
    DONE = "done"
    RECALLING = "recalling"
    """Rollback: files are moving from their new names into the run's folder."""
    RESTORING = "restoring"
    """Rollback: files are moving from the run's folder to their old names."""
    RESTORED = "restored"
    """Rolled back. Only the run's folder is left to delete."""
    DISPLACED = "displaced"
    """Rolled back, except for files whose old names have been taken by other files."""
    PURGING = "purging"

    @property
    def is_midway(self) -> bool:
        """Whether the cache is half migrated, or half rolled back."""
        return self in (Phase.WITHDRAWING, Phase.PLACING, Phase.RECALLING, Phase.RESTORING)

    @property
    def can_be_deleted(self) -> bool:
        """Whether the run's folder holds nothing that is still needed."""
        return self in (Phase.PREPARING, Phase.RESTORED, Phase.PURGING)


_RUN_NAME = re.compile(rf"(\d{{4,9}})\.({'|'.join(phase.value for phase in Phase)})")


def parse_run(name: str) -> tuple[int, Phase] | None:
    """The number and the phase of a run, from its folder's name, such as `0003.done`."""
    match = _RUN_NAME.fullmatch(name)
    return (int(match[1]), Phase(match[2])) if match else None
