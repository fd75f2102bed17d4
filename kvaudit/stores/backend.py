"""Where a store's bytes are. An engine's `Layout` says what the names mean."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from kvaudit.core.errors import OperationFailed
from kvaudit.files.text import TextInput
from kvaudit.files.walk import File, walk


class Unreadable(OperationFailed):
    """The storage cannot deliver the bytes of one object, so that object is damaged."""


class Backend(Protocol):
    """Names are relative to the store. They can hold salts, so no error may quote one."""

    label: str
    """What a message calls the store."""

    def objects(self) -> Iterator[File]:
        """Each object's name, size and time, and a stamp that changes when it is rewritten."""

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        """The bytes from `start`: all of them, or `length` if the object has that many.

        None if the object has been evicted, or if this backend has only names.
        """

    def read_config(self, name: str) -> bytes | None:
        """A text file that the engine keeps beside its pages, as UTF-8. None if there is none."""


class FolderBackend:
    """A local or mounted folder. Symbolic links are never followed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.label = str(root)
        self.nested: list[str] = []
        """Subfolders that have had in-place runs of their own. `objects` fills this in."""

    def objects(self) -> Iterator[File]:
        return walk(self._root, self.nested)

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        try:
            file = os.open(f"{self.label}/{name}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                return _read_range(file, start, length)
            finally:
                os.close(file)
        except FileNotFoundError:
            return None
        except OSError as error:
            kind = Unreadable if error.errno in (errno.EIO, errno.EBADMSG) else OperationFailed
            raise kind(f"cannot read a file in {self.label}: {error.strerror}") from None

    def read_config(self, name: str) -> bytes | None:
        path = self._root / name
        if path.is_file() and not (path.is_symlink() or path.parent.is_symlink()):
            return TextInput(path).whole()
        return None


def _read_range(file: int, start: int, length: int | None) -> bytes:
    left = os.fstat(file).st_size - start
    if length is not None:
        left = min(left, length)
    if start:
        os.lseek(file, start, os.SEEK_SET)
    data = b""
    while len(data) < left:
        if not (more := os.read(file, left - len(data))):
            raise OSError(errno.EIO, "the file is shorter than its listed size")
        data += more
    return data
