"""Keeps two kvaudits from working on one cache. It ends with its process, so it is never stale."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvaudit.core.errors import OperationFailed
from kvaudit.files.errors import unreadable


@contextmanager
def locked(root: Path, *, exclusive: bool) -> Iterator[int]:
    """Yields a descriptor of the folder. Locking it writes nothing, so a dry run can too."""
    with ExitStack() as stack:
        try:
            descriptor = _opened(root, stack)
        except OSError as error:
            raise unreadable(root, error) from None
        try:
            _lock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, root)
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


def _lock(descriptor: int, kind: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OperationFailed(f"{folder}: another kvaudit is working on it") from None
