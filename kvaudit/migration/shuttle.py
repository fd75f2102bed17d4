"""Moves a journal's files between their names and the run's folder. Any call can be repeated."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from kvaudit.core.changes import file_stamp, same_stamp
from kvaudit.core.errors import OperationFailed
from kvaudit.migration import disk
from kvaudit.migration.journal import Item, Journal
from kvaudit.migration.names import parent


class Shuttle:
    def __init__(self, root: Path, descriptor: int, journal: Journal) -> None:
        self._root, self._descriptor, self._journal = root, descriptor, journal
        self._prefix = os.path.join(root, "")
        self._real_folders = {""}

    def status(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self._path(name))
        except FileNotFoundError:
            return None

    def holds(self, name: str, item: Item) -> bool | None:
        """Whether the file of that name is the item as it was audited. None if there is none."""
        status = self.status(name)
        if status is None:
            return None
        is_copy = self._journal.is_copy
        return item.stamp is None or same_stamp(item.stamp, file_stamp(status), is_copy=is_copy)

    def move(self, name: str, new_name: str) -> None:
        """Does nothing if `name` is gone, or if another file has `new_name`."""
        source, target = self._path(name), self._path(new_name)
        try:
            disk.rename(source, target)
        except FileNotFoundError:
            if os.path.lexists(source):
                raise
            return
        except FileExistsError:
            # Where a rename is a link and an unlink, an interruption leaves both names.
            ours, theirs = self.status(name), self.status(new_name)
            if ours and theirs and os.path.samestat(ours, theirs):
                disk.sync(os.path.dirname(target))
                disk.unlink(source)
        if self._journal.header.indivisible:  # so that the manifest goes first and comes last
            disk.sync(os.path.dirname(target))
            disk.sync(os.path.dirname(source))

    def settle(self) -> None:
        """Makes all that was done so far durable."""
        disk.sync_filesystem(str(self._root), self._descriptor)

    def open_folders(self) -> None:
        """Creates the journal's folders that are missing, durably."""
        for folder in self._journal.folders:
            path = self._path(folder.name)
            status = self.status(folder.name) if folder.name else os.stat(path)
            if status is None:
                disk.mkdir(path)
            # An interrupted call leaves one that is still for its owner alone.
            if status is None or (_is_private(status) and status.st_mode != folder.st_mode):
                disk.take_access(path, folder)
        self.settle()

    def close_folders(self, *, as_before: bool) -> None:
        """Removes empty ones: to one engine a folder is an entry."""
        for folder in reversed(self._journal.folders):
            if folder.name and not (as_before and folder.existed):
                self._remove_if_empty(folder.name)

    def restore_times(self, *, root_only: bool = False) -> None:
        for folder in self._journal.folders[: 1 if root_only else None]:
            if folder.existed:
                with suppress(PermissionError, FileNotFoundError):  # only an owner may set times
                    disk.take_times(self._path(folder.name), folder)

    def _remove_if_empty(self, name: str) -> None:
        try:
            disk.rmdir(self._path(name))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ENOTDIR):
                raise

    def _path(self, name: str) -> str:
        self._require_real(parent(name))
        return self._prefix + name

    def _require_real(self, folder: str) -> None:
        """A symbolic link in place of a folder could lead out of the cache."""
        if folder in self._real_folders:
            return
        status = self.status(folder)
        if status and not stat.S_ISDIR(status.st_mode):
            raise OperationFailed(f"{self._root}: a link or a file is where a folder belongs")
        if status:
            self._real_folders.add(folder)


def _is_private(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077
