"""A snapshot's files as they stood at one moment, so that every later read sees the same ones."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from kvaudit.core.changes import CONTROL, file_stamp
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.files.errors import unreadable


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._files = dict(sorted(_walk(path)))
        except OSError as error:
            raise unreadable(path, error) from None

    def stamps(self) -> dict[str, int]:
        """Of everything that is not a folder, by name."""
        return {name: file_stamp(status) for name, status in self._files.items()}

    def size(self, name: str) -> int | None:
        """None unless `name` is a regular file. A symbolic link, which may lead out, is refused."""
        for step in (name, *map(str, PurePosixPath(name).parents)):
            if step in self._files and stat.S_ISLNK(self._files[step].st_mode):
                raise InputError(
                    f"{self.path / step}: is a symbolic link; a snapshot must hold its own files"
                )
        status = self._files.get(name)
        return status.st_size if status and stat.S_ISREG(status.st_mode) else None

    @contextmanager
    def reading(self, name: str) -> Iterator[int]:
        """A descriptor of the file. Fails if the file has changed, before or during the reading."""
        path = self.path / name
        if self.size(name) is None:
            raise InputError(f"{path}: no such file")
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                self._check_unchanged(name)
                yield descriptor
                self._check_unchanged(name)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise self.changed(name) from None
        except OSError as error:
            raise unreadable(path, error) from None

    def changed(self, name: str) -> OperationFailed:
        return OperationFailed(f"{self.path / name}: changed while in use; stop what writes to it")

    def _check_unchanged(self, name: str) -> None:
        if file_stamp(os.lstat(self.path / name)) != file_stamp(self._files[name]):
            raise self.changed(name)


def _walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(root / prefix) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending += [] if entry.name == CONTROL else [f"{prefix}{entry.name}/"]
                else:
                    yield prefix + entry.name, entry.stat(follow_symlinks=False)
