"""Checks, before anything changes, that there are the permissions, the space and the names."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from kvaudit.core.changes import Changes
from kvaudit.core.errors import OperationFailed
from kvaudit.files import disk
from kvaudit.files.staging import stage_path
from kvaudit.files.walk import check_name, not_a_folder, parent
from kvaudit.migration.journal import (
    FolderRecord,
)

_BYTES_PER_NAME = 256
"""For a name in a folder, or in the journal."""
_BYTES_PER_FOLDER = 4096


class Footprint(NamedTuple):
    """What an in-place run touches."""

    folders: list[FolderRecord]
    """Parents first. Empty if nothing changes."""
    files: int
    """Counts the cache's files and the new ones."""


def check_in_place(changes: Changes) -> Footprint:
    root, folders, files = changes.root, _Folders(changes.root), len(changes.new_files)
    for name, new_name, _ in changes.tracked_moves("Checking folders"):
        files += 1
        if new_name != name:
            folders.add(name, name)
            folders.require_removable(name)
            folders.add(new_name or name, name)
    for file in changes.new_files:
        folders.add(file.name, file.like or file.name)
    if folders.found:
        _check_new_names(changes)
        created = sum(not folder.existed for folder in folders.found.values())
        needed = _size_of_new_files(changes) + files * _BYTES_PER_NAME + created * _BYTES_PER_FOLDER
        _check_space(root, needed, created + len(changes.new_files))
    return Footprint(list(folders.found.values()), files)


def check_out(changes: Changes, destination: Path) -> bool:
    """Returns whether files can be hard-linked into `destination`. It tries one to find out."""
    final = Path(os.path.realpath(destination))
    nearest = next(each for each in final.parents if os.path.lexists(each))
    if not os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
        raise OperationFailed(f"{destination}: cannot be created, as {nearest} is not writable")
    _check_new_names(changes)
    trial = os.path.join(nearest, f"{stage_path(final).stem}.kvaudit-trial")
    prefix = os.path.join(changes.root, "")
    carried = (prefix + name for name, new_name, _ in changes.moves() if new_name is not None)
    first = next(carried, None)
    needed = _size_of_new_files(changes)
    can_link = first is None or _try_transfer(disk.link, first, trial)
    if first and not can_link:
        is_cloned = os.path.isfile(first) and _try_transfer(disk.clone, first, trial)
        for path in (first, *carried):
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                needed += 0 if is_cloned else status.st_size
                if stat.S_ISREG(status.st_mode) and not os.access(path, os.R_OK):
                    raise OperationFailed(f"{changes.root}: could not be read: Permission denied")
    _check_space(nearest, needed, len(changes.new_files))
    return can_link


class _Folders:
    """Collects the folders that a run writes in, and refuses one that it cannot write in."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._device = os.stat(root).st_dev
        self.found: dict[str, FolderRecord] = {}

    def add(self, name: str, origin: str) -> None:
        """Adds a file's parents. A new one copies the attributes of that parent of `origin`."""
        check_name(name, self._root)
        self._add(parent(name), parent(origin))

    def require_removable(self, name: str) -> None:
        """In a folder with the sticky bit, a file can be renamed only by its owner."""
        folder, user = self.found[parent(name)], os.geteuid()
        if folder.st_mode & stat.S_ISVTX and user not in (0, folder.st_uid):
            with suppress(FileNotFoundError):
                if os.lstat(os.path.join(self._root, name)).st_uid != user:
                    raise OperationFailed(
                        f"{self._root}: has another user's files in a sticky folder, so you cannot "
                        "rename them; run as root"
                    )

    def _add(self, name: str, origin: str) -> None:
        if name in self.found:
            return
        if name:
            self._add(parent(name), parent(origin))
        own = self._writable(name)
        like = own or self._writable(origin) or self.found[parent(name)]
        times = like.st_atime_ns, like.st_mtime_ns
        self.found[name] = FolderRecord(
            name, bool(own), like.st_mode, like.st_uid, like.st_gid, *times
        )

    def _writable(self, name: str) -> os.stat_result | None:
        """Errors name no folder but the root, since a name can hold a salt."""
        path = os.path.join(self._root, name)
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            return None
        if not stat.S_ISDIR(status.st_mode):
            raise not_a_folder(self._root)
        if status.st_dev != self._device:
            raise OperationFailed(
                f"{self._root}: spans filesystems, and files cannot be renamed across them; run "
                "once on each, or use --out"
            )
        if not os.access(path, os.W_OK | os.X_OK, effective_ids=True):
            where = "a folder in it is" if name else "it is"
            raise OperationFailed(f"{self._root}: {where} not writable; run as its owner")
        return status


def _check_new_names(changes: Changes) -> None:
    """Each new name must be free, or belong to a file that moves away."""
    moves = changes.tracked_moves("Checking new names")
    renamed = (new for name, new, _ in moves if new and new != name)
    new_names = chain(renamed, (file.name for file in changes.new_files))
    taken = {name for name in new_names if _is_taken(changes.root, name)}
    if taken:
        taken.difference_update(name for name, new, _ in changes.moves() if new != name)
    if taken:
        raise OperationFailed(
            f"{changes.root}: new names that are taken by other files: {len(taken):,}. Those files "
            "are not cache entries, or were added after the audit. `--dry-run --entries FILE` "
            "lists the new names"
        )


def _is_taken(root: Path, name: str) -> bool:
    try:
        os.lstat(os.path.join(root, name))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise OperationFailed(f"{root}: a new name is too long for its filesystem") from None
        raise
    return True


def _try_transfer(transfer: disk.Transfer, source: str, trial: str) -> bool:
    """The trial file's name is fixed, so that a rerun deletes one that a killed run left."""
    if os.path.lexists(trial):
        disk.unlink(trial)
    try:
        transfer(source, trial)
    except FileNotFoundError:
        return True  # just evicted; the run copes with that
    except OSError as error:
        if error.errno not in disk.UNSUPPORTED | disk.TOO_MANY_LINKS:
            raise
        return error.errno in disk.TOO_MANY_LINKS
    disk.unlink(trial)
    disk.sync(os.path.dirname(trial))
    return True


def _size_of_new_files(changes: Changes) -> int:
    return sum(file.size for file in changes.new_files)


def _check_space(folder: Path, size: int, inodes: int) -> None:
    free = os.statvfs(folder)
    available = free.f_bavail * free.f_frsize
    if free.f_blocks and size > available:
        raise OperationFailed(
            f"{folder}: not enough space: about {size / 2**20:,.1f} MiB is needed, and "
            f"{available / 2**20:,.1f} MiB is free"
        )
    if free.f_files and inodes > free.f_favail:
        raise OperationFailed(f"{folder}: not enough space: {inodes:,} more inodes are needed")
