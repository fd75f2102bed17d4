"""What a migration does to a folder, as data. Names are relative to the folder and use `/`."""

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
"""The folder in a cache that holds journals and quarantines. It is no part of the cache."""

HALFWAY = (
    "{} is half-migrated: an in-place run, or its rollback, was interrupted or is still going on. "
    "Repeat that command, or run `kvaudit rollback`."
)

_INODE_BITS = 27
_PRIME = (1 << 36) - 5


class Move(NamedTuple):
    """What becomes of one existing file."""

    name: str
    new_name: str | None
    """None if it is left behind; `name` if it stays as it is."""
    stamp: int | None = None
    """`file_stamp` of the file when it was audited, to notice that it has been replaced since."""


class NewFile(NamedTuple):
    name: str
    chunks: Callable[[], Iterable[bytes | memoryview]]
    like: str | None = None
    """The existing file whose mode it takes. Without one it is for its owner alone."""
    size: int = 0
    """About how many bytes it takes."""


@dataclass(frozen=True)
class Changes:
    root: Path
    moves: Callable[[], Iterable[Move]]
    """One for every file and symbolic link under `root`, entry or not. May be called again."""
    new_files: Sequence[NewFile] = ()
    """In the order that they should appear. A file that one replaces is left behind by its move."""
    indivisible: bool = False
    """Whether the files make sense only together, so that one that has changed fails the whole."""
    count: int | None = None
    """Of the moves, if they are many."""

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
    """For stamps, or columns of them. A faithful copy of a cache keeps all but the inodes."""
    return (first ^ second) >> (_INODE_BITS * is_copy) == 0


class Phase(Enum):
    PREPARING = "preparing"
    """The journal is not whole, and the cache is untouched."""
    WITHDRAWING = "withdrawing"
    """From the old names to the run's folder."""
    PLACING = "placing"
    """From there to the new names. What stays behind is the quarantine."""
    DONE = "done"
    RECALLING = "recalling"
    """From the new names to the run's folder."""
    RESTORING = "restoring"
    """From there to the old names."""
    RESTORED = "restored"
    """Rolled back. All that is left is to delete the run."""
    DISPLACED = "displaced"
    """Rolled back, but for files whose names something else has taken since."""
    PURGING = "purging"

    @property
    def is_midway(self) -> bool:
        return self in (Phase.WITHDRAWING, Phase.PLACING, Phase.RECALLING, Phase.RESTORING)

    @property
    def is_litter(self) -> bool:
        return self in (Phase.PREPARING, Phase.RESTORED, Phase.PURGING)


_NAME = re.compile(rf"(\d{{4,9}})\.({'|'.join(phase.value for phase in Phase)})")


def parse_run(name: str) -> tuple[int, Phase] | None:
    """The number and the phase in the name of a run's folder."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), Phase(match[2])) if match else None
