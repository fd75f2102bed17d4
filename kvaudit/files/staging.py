"""Creates a folder that appears whole or not at all.

It is filled under a hidden name beside its destination, synced, and renamed once. The name is
fixed and the folder is locked: an unlocked one was left by a killed run, and is deleted.
"""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kvaudit.core.changes import NewFile
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.files import disk
from kvaudit.files.errors import system_cause
from kvaudit.files.walk import check_name

_LONGEST_STEM = 200  # Bytes. Leaves room for the suffix in a name of 255.


class StagingFolder(NamedTuple):
    folder: str
    descriptor: int


def stage_path(destination: Path) -> Path:
    final = Path(os.path.realpath(destination))
    stem = os.fsencode(final.name)[:_LONGEST_STEM].decode(errors="ignore")
    return final.parent / f".{stem}.kvaudit-partial"


def check_vacant(destination: Path) -> None:
    final = Path(os.path.realpath(destination))
    if os.path.lexists(destination) or os.path.lexists(final):
        raise _already_exists(destination)
    nearest = next(parent for parent in final.parents if os.path.lexists(parent))
    if not os.path.isdir(nearest):
        raise InputError(f"{destination}: cannot be created, because {nearest} is not a folder")


@contextmanager
def staged(destination: Path) -> Iterator[StagingFolder]:
    """An empty folder to fill and sync. It becomes `destination` unless the block raises."""
    check_vacant(destination)
    final = Path(os.path.realpath(destination))
    try:
        with (
            _with_parents(final),
            _created_and_locked(str(stage_path(final)), destination) as stage,
        ):
            yield stage
            try:
                disk.rename(stage.folder, str(final))
            except FileExistsError:
                raise _already_exists(destination) from None
            try:
                disk.sync(str(final.parent))
            except BaseException:
                disk.rename(str(final), stage.folder)  # So that a failure leaves no result.
                raise
    except OSError as error:
        cause = system_cause(error)
        raise OperationFailed(f"{destination}: could not be written: {cause}") from None


def publish_files(destination: Path, files: Iterable[NewFile]) -> None:
    """Creates `destination`, readable by its owner only. Files are written one at a time."""
    with staged(destination) as stage:
        for file in files:
            check_name(file.name, destination)
            for above in reversed(Path(file.name).parents):
                if not os.path.isdir(f"{stage.folder}/{above}"):
                    disk.mkdir(f"{stage.folder}/{above}")
            disk.write(f"{stage.folder}/{file.name}", file.chunks())
        disk.sync_tree(stage.folder)


@contextmanager
def _with_parents(final: Path) -> Iterator[None]:
    missing = [parent for parent in final.parents if not os.path.lexists(parent)]
    try:
        for parent in reversed(missing):
            with suppress(FileExistsError):
                disk.mkdir(str(parent), 0o777)
            disk.sync(str(parent.parent))
        yield
    except BaseException:
        for parent in missing:
            with suppress(OSError):
                disk.rmdir(str(parent))
        raise


@contextmanager
def _created_and_locked(folder: str, destination: Path) -> Iterator[StagingFolder]:
    if os.path.lexists(folder):
        with _locked(folder, destination):
            _discard(folder)
    try:
        disk.mkdir(folder)
    except FileExistsError:
        raise _in_use(destination) from None
    with _locked(folder, destination) as stage:
        try:
            yield stage
        except BaseException:
            with suppress(OSError):  # The next run deletes whatever is left.
                if _still_there(stage):
                    _discard(folder)
            raise


def _discard(folder: str) -> None:
    """Syncs first, or a crash could leave half of it under the name of the destination."""
    disk.sync(os.path.dirname(folder))
    disk.remove_tree(folder)


@contextmanager
def _locked(folder: str, destination: Path) -> Iterator[StagingFolder]:
    with ExitStack() as cleanup:
        try:
            stage = StagingFolder(
                folder, os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            )
            cleanup.callback(os.close, stage.descriptor)
            fcntl.flock(stage.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = _still_there(stage)  # Its last holder may have renamed or removed it.
        except (BlockingIOError, FileNotFoundError):
            held = False
        except OSError as error:
            if error.errno in (errno.ENOTDIR, errno.ELOOP):
                raise InputError(
                    f"{folder}: is in the way of kvaudit's temporary folder; move or remove it"
                ) from None
            raise
        if not held:
            raise _in_use(destination)
        yield stage


def _still_there(stage: StagingFolder) -> bool:
    return os.path.samestat(os.fstat(stage.descriptor), os.lstat(stage.folder))


def _already_exists(destination: Path) -> InputError:
    return InputError(f"{destination}: already exists; name a new folder")


def _in_use(destination: Path) -> OperationFailed:
    return OperationFailed(f"{destination}: another kvaudit is writing it")
