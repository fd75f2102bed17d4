"""What a file's size and outermost bytes say of it. No tensor is read, and nothing is unpickled."""

from __future__ import annotations

import errno
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.errors import OperationFailed

Sizes = NDArray[np.int64]
"""By entry. -1 for anything but a regular file."""

T = TypeVar("T")

_READ_BYTES = 128 << 10


def usual_sizes(classes: np.ndarray, sizes: Sizes) -> Sizes:
    """By entry: the commonest positive size in its class."""
    usual = np.zeros(len(sizes), np.int64)
    for rows in rows_by_class(classes):
        usual[rows] = commonest(sizes[rows][sizes[rows] > 0])
    return usual


def rows_by_class(classes: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(classes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1) if len(order) else []


def commonest(values: np.ndarray) -> int:
    """The larger of equals, and 0 of none."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts == counts.max()][-1]) if len(distinct) else 0


def peek(root: Path | None, name: str, look: Callable[[BinaryIO], T]) -> T | None:
    """What `look` makes of a file. None if it is out of reach, or was evicted since the listing."""
    if root is None:
        return None
    try:
        with open(os.path.join(root, name), "rb", opener=_without_waiting) as file:
            return look(file)
    except FileNotFoundError:
        return None
    except OSError as error:  # its file name may hold a salt
        raise OperationFailed(f"cannot read a file in {root}: {error.strerror}") from None


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def reads_whole(file: BinaryIO) -> bool:
    """Whether the disk gives every byte that the file is said to have."""
    descriptor, length = file.fileno(), 0
    try:
        while chunk := os.read(descriptor, _READ_BYTES):
            length += len(chunk)
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG):
            raise
        return False
    return length == os.fstat(descriptor).st_size


def archive_is_whole(file: BinaryIO) -> bool | None:
    """`torch.save` writes a zip archive, which ends in its directory. None for any other file."""
    return zipfile.is_zipfile(file) if file.read(4) == b"PK\3\4" else None
