"""What a file's size and outermost bytes say of it. No tensor is read, and nothing is unpickled."""

from __future__ import annotations

import errno
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.errors import OperationFailed

Sizes = NDArray[np.int64]
"""By entry. -1 for anything but a regular file."""

Content = Literal["data", "zeros", "empty", "unreadable"]

T = TypeVar("T")

_READ_BYTES = 128 << 10
_GLANCE_BYTES = 512


def whole_sizes(classes: np.ndarray, sizes: Sizes) -> Sizes:
    """By entry: the size of a whole file of its class."""
    whole = np.zeros(len(sizes), np.int64)
    for rows in rows_by_class(classes):
        whole[rows] = largest_agreed(sizes[rows][sizes[rows] > 0])
    return whole


def rows_by_class(classes: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(classes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1) if len(order) else []


def largest_agreed(sizes: np.ndarray) -> int:
    """The largest size that two files have, else the largest, else 0.

    A full disk can cut most files at one length, but no fault makes several of them longer.
    """
    distinct, counts = np.unique(sizes, return_counts=True)
    agreed = distinct[counts > 1]
    return int((agreed if len(agreed) else distinct).max(initial=0))


def peek(root: Path | None, name: str, look: Callable[[BinaryIO], T]) -> T | None:
    """What `look` makes of a file. None if it is out of reach, or was evicted since the listing."""
    if root is None:
        return None
    try:
        with open(os.path.join(root, name), "rb", buffering=0, opener=_without_waiting) as file:
            return look(file)
    except FileNotFoundError:
        return None
    except OSError as error:  # its file name may hold a salt
        raise OperationFailed(f"cannot read a file in {root}: {error.strerror}") from None


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def page_content(file: BinaryIO, start: int, *, to_the_end: bool) -> Content:
    """What a file holds from `start` on. Unless `to_the_end`, it stops at the first data."""
    descriptor, has_data = file.fileno(), False
    position, step = os.lseek(descriptor, start, os.SEEK_SET), _GLANCE_BYTES
    try:
        while chunk := os.read(descriptor, _READ_BYTES if to_the_end else step):
            position, step = position + len(chunk), _READ_BYTES
            has_data = has_data or chunk != bytes(len(chunk))
            if has_data and not to_the_end:
                return "data"
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG):
            raise
        return "unreadable"
    if position != os.fstat(descriptor).st_size:
        return "unreadable"
    return "data" if has_data else "zeros" if position else "empty"


def archive_is_whole(file: BinaryIO) -> bool | None:
    """`torch.save` writes a zip archive, which ends in its directory. None for any other file."""
    return zipfile.is_zipfile(file) if file.read(4) == b"PK\3\4" else None
