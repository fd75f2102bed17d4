"""Writes a new folder from an existing one, which stays as it is."""

from __future__ import annotations

import os
import stat
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from kvaudit.core.changes import Changes, NewFile, file_stamp
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.files import disk
from kvaudit.files.output import is_within
from kvaudit.files.staging import check_vacant, stage_path, staged
from kvaudit.files.walk import check_name, parent
from kvaudit.migration.other_writers import Interference, changed_in_use, compare

_Outcome = Literal["linked", "cloned", "copied", "changed"]

_PACKING = struct.Struct("<IIIqq")


@dataclass(frozen=True)
class Published:
    """How the files were carried."""

    linked: int = 0
    cloned: int = 0
    copied: int = 0
    interference: Interference = field(default_factory=Interference)
    """Changes to the source since the audit. None of those files was carried."""


def check_destination(source: Path, destination: Path) -> None:
    """Refuses a destination that exists or overlaps the source. Writes nothing."""
    check_vacant(destination)
    if is_within(destination, source):
        raise InputError(f"{destination}: is inside {source}; name a folder outside it")
    if is_within(source, stage_path(destination)):
        raise InputError(
            f"{source}: kvaudit needs this path for the temporary copy of {destination}; name "
            "another output folder"
        )


def publish_changes(changes: Changes, destination: Path, only: str | None = None) -> Published:
    """Creates `destination`: `changes.root` after the changes, without empty folders."""
    check_destination(changes.root, destination)
    with staged(destination) as stage:
        tree = _NewTree(changes.root, stage.folder)
        try:
            outcomes: Counter[str] = Counter(
                tree.carry(name, new_name, stamp)
                for name, new_name, stamp in changes.tracked_moves("Carrying")
                if new_name is not None
            )
            for file in changes.tracked_new_files():
                tree.write(file)
        except FileExistsError:
            raise OperationFailed(f"{destination}: two files would get the same name") from None
        except PermissionError as error:
            if not str(error.filename).startswith(os.path.join(changes.root, "")):
                raise
            raise OperationFailed(f"{changes.root}: could not be read: {error.strerror}") from None
        audited = ((name, stamp) for name, _, stamp in changes.moves())
        interference = compare(changes.root, audited, only=only)
        if changes.indivisible and (outcomes["changed"] or interference.hit_audited_files):
            raise changed_in_use(changes.root)
        for name, new_name, stamp in changes.moves() if interference.hit_audited_files else ():
            if new_name is not None:
                tree.drop_if_changed(name, new_name, stamp)
        tree.finish()
        disk.sync_filesystem(stage.folder, stage.descriptor)
    return Published(outcomes["linked"], outcomes["cloned"], outcomes["copied"], interference)


class _Attributes(NamedTuple):
    """A folder's attributes. They are stored packed, because vLLM has almost a folder per file."""

    st_mode: int
    st_uid: int
    st_gid: int
    st_atime_ns: int
    st_mtime_ns: int


def _packed_attributes(folder: str) -> bytes:
    status = os.stat(folder)
    return _PACKING.pack(*(getattr(status, name) for name in _Attributes._fields))


class _NewTree:
    """The folder being filled. Paths are plain strings, since there may be ten million."""

    def __init__(self, source: Path, target: str) -> None:
        self._root = source
        self._source = os.path.join(source, "")
        self._target = os.path.join(target, "")
        self._can_link = self._can_clone = True
        # Each folder made so far, parents first, with the attributes that it will get.
        self._folders = {"": _packed_attributes(self._source)}

    def carry(self, name: str, new_name: str, stamp: int | None) -> _Outcome:
        check_name(name, self._root)
        check_name(new_name, self._root)
        source, target = self._source + name, self._target + new_name
        placed = False
        try:
            self._make_folder(parent(new_name), parent(name))
            outcome = self._transfer(source, target)
            placed = True
            # Checked afterwards, so that a file replaced during the transfer is noticed too.
            if self._is_as_audited(name, stamp):
                return outcome
        except (FileNotFoundError, NotADirectoryError):
            if not os.path.isdir(self._target + parent(new_name)) and os.path.lexists(source):
                raise  # It is the destination that went missing.
        if placed:
            disk.unlink(target)
        return "changed"

    def drop_if_changed(self, name: str, new_name: str, stamp: int | None) -> None:
        """A later write to the source file also changes its hard link in the new folder."""
        if not self._is_as_audited(name, stamp):
            with suppress(FileNotFoundError):
                disk.unlink(self._target + new_name)

    def write(self, file: NewFile) -> None:
        check_name(file.name, self._root)
        target = self._target + file.name
        self._make_folder(parent(file.name), parent(file.like or ""))
        disk.write(target, file.chunks())
        if file.like is not None:
            disk.take_access(target, os.stat(self._source + file.like))

    def finish(self) -> None:
        """Sets modes and times last: filling a folder needs write access and changes its time."""
        os.stat(self._source)  # If the whole source is gone, that is a failure and no eviction.
        for folder, packed in reversed(self._folders.items()):
            like = _Attributes(*_PACKING.unpack(packed))
            disk.take_times(self._target + folder, like)
            disk.take_access(self._target + folder, like)

    def _is_as_audited(self, name: str, stamp: int | None) -> bool:
        try:
            return stamp is None or stamp == file_stamp(os.lstat(self._source + name))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _make_folder(self, folder: str, origin: str) -> None:
        if folder in self._folders:
            return
        self._make_folder(parent(folder), parent(origin))
        model = folder if _is_folder(self._source + folder) else origin
        like = _packed_attributes(self._source + model)
        disk.mkdir(self._target + folder)
        self._folders[folder] = like

    def _transfer(self, source: str, target: str) -> _Outcome:
        if self._can_link:
            try:
                disk.link(source, target)
                return "linked"
            except OSError as error:
                if error.errno in disk.UNSUPPORTED:
                    self._can_link = False
                elif error.errno not in disk.TOO_MANY_LINKS:
                    raise
        status = os.lstat(source)
        outcome = self._duplicate(source, target, status)
        disk.take_times(target, status)
        disk.take_access(target, status)
        return outcome

    def _duplicate(self, source: str, target: str, status: os.stat_result) -> _Outcome:
        if not stat.S_ISREG(status.st_mode):
            disk.copy_special(source, target, status)
            return "copied"
        if self._can_clone:
            try:
                disk.clone(source, target)
                return "cloned"
            except OSError as error:
                if error.errno not in disk.UNSUPPORTED:
                    raise
                self._can_clone = False
        disk.copy(source, target)
        return "copied"


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
