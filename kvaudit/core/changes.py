"""What a migration does to a folder, as data. Names are relative to the folder and use `/`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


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


@dataclass(frozen=True)
class Changes:
    root: Path
    moves: Callable[[], Iterable[Move]]
    """One for every file and symbolic link under `root`, entry or not. May be called again."""
    new_files: Sequence[NewFile] = ()
    """In the order that they should appear. A file that one replaces is left behind by its move."""
    indivisible: bool = False
    """Whether the files make sense only together, so that one that has changed fails the whole."""


def file_stamp(inode: int, size: int, mtime_ns: int) -> int:
    """63 bits that change when a file is replaced or rewritten, and survive a rename or a link."""
    return (inode * 0x9E3779B97F4A7C15 + size * 0xBF58476D1CE4E5B9 + mtime_ns) % 2**63
