"""Keeps two kvaudits from working on one cache. It ends with its process, so it is never stale."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvaudit.core.errors import OperationFailed
from kvaudit.files.errors import unreadable


@contextmanager
def locked(root: Path, *, exclusive: bool) -> Iterator[int]:
    """Yields a descriptor of the folder. Locking it writes nothing, so a dry run can too."""
    try:
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise unreadable(root, error) from None
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OperationFailed(f"{root}: another kvaudit is working on it") from None
        except OSError as error:
            if exclusive:
                raise OperationFailed(f"{root}: cannot be locked: {error.strerror}") from None
        yield descriptor
    finally:
        os.close(descriptor)
