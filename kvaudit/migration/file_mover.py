"""Moves files inside one cache, without overwriting a name or following a link out of it."""

from __future__ import annotations

import errno
import filecmp
import os
import stat
from contextlib import suppress
from pathlib import Path

from kvaudit.core.changes import file_stamp, same_stamp
from kvaudit.files import disk
from kvaudit.files.walk import not_a_folder, parent
from kvaudit.migration.journal import FolderRecord, Item, Journal, Run


class FileMover:
    def __init__(self, root: Path, descriptor: int, journal: Journal) -> None:
        self._root, self._descriptor, self._journal = root, descriptor, journal
        self._prefix = os.path.join(root, "")
        self._real_folders = {""}
        self._is_synced = False  # a killed process may have left unsynced writes

    def check_folders(self, run: Run) -> None:
        """Refuses a link in place of a folder, and recreates empty folders that a copy left out."""
        for folder in self._journal.folders:
            self._is_folder(folder.name)
        holding_folders = run.holding_folders(self._journal.count)
        for missing in [holder for holder in holding_folders if not self._is_folder(holder)]:
            disk.mkdir(self._path_to_write(missing))

    def status(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self._path(name))
        except FileNotFoundError:
            return None

    def is_as_audited(self, name: str, item: Item) -> bool | None:
        """Whether the file at `name` is the audited one. None if there is no such file."""
        status = self.status(name)
        if status is None:
            return None
        is_copy = self._journal.is_copy
        return item.stamp is None or same_stamp(item.stamp, file_stamp(status), is_copy=is_copy)

    def move(self, name: str, new_name: str) -> bool:
        """Returns False, and does nothing, if `name` is missing or `new_name` is taken."""
        status = self.status(name)
        if status is None or stat.S_ISDIR(status.st_mode):
            return False
        source, target = self._path_to_write(name), self._path_to_write(new_name)
        try:
            disk.rename(source, target)
        except FileNotFoundError:
            if os.path.lexists(source):
                raise
            return False
        except FileExistsError:
            # Where a rename is a link and an unlink, an interruption leaves both names.
            if not self._is_same_file(source, target):
                return False
            disk.sync(os.path.dirname(target))
            disk.unlink(source)
        return True

    def sync(self) -> None:
        """Makes every write so far durable."""
        if not self._is_synced:
            disk.sync_filesystem(str(self._root), self._descriptor)
            self._is_synced = True

    def create_folders(self) -> None:
        """Creates the journal's missing folders, gives them their modes, and syncs."""
        for folder in self._journal.folders:
            if not self._is_folder(folder.name):
                disk.mkdir(self._path_to_write(folder.name))
        for folder in self._journal.folders:
            if folder.name and self._lacks_its_mode(folder):
                disk.take_access(self._path_to_write(folder.name), folder)
        self.sync()

    def remove_empty_folders(self, *, keep_old: bool) -> None:
        """vLLM's example connector treats even an empty folder as an entry, so none may stay."""
        for folder in reversed(self._journal.folders):
            if folder.name and not (keep_old and folder.existed):
                self._remove_if_empty(folder.name)

    def restore_times(self, *, root_only: bool = False) -> None:
        for folder in self._journal.folders:
            if folder.existed and not (root_only and folder.name):
                with suppress(PermissionError, FileNotFoundError):  # only an owner may set times
                    disk.take_times(self._path_to_write(folder.name), folder)

    def _is_same_file(self, first: str, second: str) -> bool:
        """In a copy of the cache, two hard links may have become two equal files."""
        ours, theirs = os.lstat(first), os.lstat(second)
        return os.path.samestat(ours, theirs) or (
            self._journal.is_copy
            and stat.S_ISREG(ours.st_mode & theirs.st_mode)
            and same_stamp(file_stamp(ours), file_stamp(theirs), is_copy=True)
            and filecmp.cmp(first, second, shallow=False)
        )

    def _lacks_its_mode(self, folder: FolderRecord) -> bool:
        """Whether the folder is still as `mkdir` left it: private and without files."""
        path = self._path(folder.name)
        status = os.lstat(path)
        access = status.st_mode, status.st_uid, status.st_gid
        if status.st_mode & 0o077 or access == (folder.st_mode, folder.st_uid, folder.st_gid):
            return False
        return not any(files for _, _, files in os.walk(path))

    def _remove_if_empty(self, name: str) -> None:
        try:
            disk.rmdir(self._path_to_write(name))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ENOTDIR):
                raise
        self._real_folders.discard(name)

    def _path_to_write(self, name: str) -> str:
        self._is_synced = False
        return self._path(name)

    def _path(self, name: str) -> str:
        self._is_folder(parent(name))
        return self._prefix + name

    def _is_folder(self, name: str) -> bool:
        """False if it is missing. A symbolic link in its place could lead out of the cache."""
        if name not in self._real_folders:
            status = self.status(name)
            if status is None:
                return False
            if not stat.S_ISDIR(status.st_mode):
                raise not_a_folder(self._root)
            self._real_folders.add(name)
        return True
