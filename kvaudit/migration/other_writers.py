"""Locks a cache against a second kvaudit, and detects any other writer."""

from __future__ import annotations

import fcntl
import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvaudit.core.changes import same_stamp
from kvaudit.core.errors import OperationFailed
from kvaudit.core.progress import Stage, tracked
from kvaudit.files.errors import unreadable
from kvaudit.files.walk import walk

_NO_STAMP = -1


@contextmanager
def locked(root: Path, *, exclusive: bool, label: str | None = None) -> Iterator[int]:
    """Yields the folder's descriptor. The lock writes nothing, so a dry run can take it too."""
    with ExitStack() as stack:
        try:
            descriptor = _opened(root, stack)
        except OSError as error:
            raise unreadable(root, error) from None
        try:
            _lock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, label or root)
        except OSError as error:
            if exclusive:
                raise OperationFailed(f"{root}: cannot be locked: {error.strerror}") from None
        for above in Path(os.path.realpath(root)).parents:  # a run there covers this folder too
            with suppress(OSError):
                _lock(_opened(above, stack), fcntl.LOCK_SH, above)
        yield descriptor


def _opened(folder: Path, stack: ExitStack) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    stack.callback(os.close, descriptor)
    return descriptor


def _lock(descriptor: int, kind: int, folder: Path | str) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OperationFailed(f"{folder}: another kvaudit is working on it") from None


class Interference(NamedTuple):
    """Files that something other than kvaudit has changed."""

    added: int = 0
    replaced: int = 0
    evicted: int = 0

    @property
    def hit_audited_files(self) -> bool:
        return bool(self.replaced or self.evicted)

    @property
    def wrote_files(self) -> bool:
        return bool(self.added or self.replaced)

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {what}" for what, count in self._asdict().items() if count)


def changed_in_use(root: Path) -> OperationFailed:
    return OperationFailed(
        f"{root}: changed while in use; stop the process that writes to it, and try again"
    )


def compare(
    root: Path,
    expected: Iterable[tuple[str, int | None]],
    *,
    is_copy: bool = False,
    only: str | None = None,
) -> Interference:
    """Compares the folder with the `expected` names and stamps.

    A new file whose name lacks `only` belongs to another store, and is not counted.
    """
    is_ours = bytearray()

    def found() -> Iterator[tuple[str, int]]:
        for file in tracked(walk(root), Stage("Looking for other writers", "files", len(names))):
            is_ours.append((only or "") in file.name)
            yield file.name, file.stamp

    names, stamps = _columns(expected)
    found_names, found_stamps = _columns(found())
    _, known, present = np.intersect1d(names, found_names, return_indices=True)
    same = same_stamp(stamps[known], found_stamps[present], is_copy=is_copy)
    added = np.count_nonzero(np.delete(np.frombuffer(is_ours, np.bool_), present))
    replaced = np.count_nonzero(~same & (stamps[known] != _NO_STAMP))
    return Interference(int(added), int(replaced), len(names) - len(known))


def _columns(
    files: Iterable[tuple[str, int | None]],
) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    names, stamps = array("Q"), array("q")
    for name, stamp in files:
        names.append(xxh3_64_intdigest(os.fsencode(name)))
        stamps.append(_NO_STAMP if stamp is None else stamp)
    return np.asarray(names, np.uint64), np.asarray(stamps, np.int64)
