"""Every write that kvaudit makes to a cache, one function each, so a test can fail any of them.

Nothing here overwrites a name or follows a symbolic link. A new file is private to its owner until
`take_access` is called, and nothing is durable before a sync. Failures raise `OSError`. Its text
holds file names, which can hold salts, so callers must not print it.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import BinaryIO, Protocol

UNSUPPORTED = frozenset(
    {errno.EXDEV, errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
    | {errno.ENOTTY, errno.EBADF, errno.EACCES}
)
"""The errors by which a filesystem says that it lacks an operation. Nothing is broken."""
TOO_MANY_LINKS = frozenset({errno.EMLINK})
"""This one file cannot be linked, and others can."""

Transfer = Callable[[str, str], None]

_AT_FDCWD = -100
_RENAME_NOREPLACE = 1
_FICLONE = 0x40049409
_SYNC_FILE_RANGE_WRITE = 2
_COPY_BUFFER = 1 << 20
_WRITE_BACK_BYTES = 32 << 20
_libc = ctypes.CDLL(None, use_errno=True)


class Attributes(Protocol):
    """The part of a file's status that can be copied to another file."""

    @property
    def st_mode(self) -> int: ...
    @property
    def st_uid(self) -> int: ...
    @property
    def st_gid(self) -> int: ...
    @property
    def st_atime_ns(self) -> int: ...
    @property
    def st_mtime_ns(self) -> int: ...


def mkdir(path: str, mode: int = 0o700) -> None:
    os.mkdir(path, mode)


def write(path: str, chunks: Iterable[bytes | memoryview]) -> None:
    with _create(path) as file:
        waiting = 0
        for chunk in chunks:
            waiting += file.write(chunk)
            if waiting >= _WRITE_BACK_BYTES:
                # Start the disk now, or it idles until the sync. This does not wait for it.
                waiting, whole = 0, ctypes.c_int64(0)
                _try_libc("sync_file_range", file.fileno(), whole, whole, _SYNC_FILE_RANGE_WRITE)


def link(source: str, target: str) -> None:
    os.link(source, target, follow_symlinks=False)


def clone(source: str, target: str) -> None:
    """Makes a copy-on-write copy. If that fails, no `target` is left."""
    with _read(source) as original, _create(target) as file:
        try:
            fcntl.ioctl(file, _FICLONE, original.fileno())
        except OSError:
            os.unlink(target)
            raise


def copy(source: str, target: str) -> None:
    with _read(source) as original, _create(target) as file:
        shutil.copyfileobj(original, file, _COPY_BUFFER)


def copy_special(source: str, target: str, status: os.stat_result) -> None:
    """Copies a file that has no contents to read: a symbolic link, a pipe, a socket."""
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), target)
    else:
        os.mknod(target, stat.S_IFMT(status.st_mode) | 0o600, status.st_rdev)


def take_access(path: str, like: Attributes) -> None:
    """Gives `path` the mode of `like`, and as much of its owner and group as is permitted."""
    for owner in (like.st_uid, -1):
        try:
            os.chown(path, owner, like.st_gid, follow_symlinks=False)
            break
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
    if not stat.S_ISLNK(like.st_mode):
        os.chmod(path, stat.S_IMODE(like.st_mode))


def take_times(path: str, like: Attributes) -> None:
    os.utime(path, ns=(like.st_atime_ns, like.st_mtime_ns), follow_symlinks=False)


def rename(source: str, target: str) -> None:
    """Raises `FileExistsError` if anything has the name `target`."""
    old, new = os.fsencode(source), os.fsencode(target)
    if _try_libc("renameat2", _AT_FDCWD, old, _AT_FDCWD, new, _RENAME_NOREPLACE):
        return
    if not stat.S_ISDIR(os.lstat(source).st_mode) and _try_link(source, target):
        sync(os.path.dirname(target))  # or a crash could keep the unlink and lose the link
        unlink(source)
    elif os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    else:
        # A folder replaces only an empty one. A file could replace one that appears this instant.
        os.rename(source, target)


def unlink(path: str) -> None:
    os.unlink(path)


def rmdir(path: str) -> None:
    os.rmdir(path)


def remove_tree(folder: str) -> None:
    """Removes a folder, read-only or not. Files keep their modes: a hard link shares them."""
    with suppress(PermissionError):
        os.chmod(folder, 0o700)
    for entry in _list(folder):
        (remove_tree if entry.is_dir(follow_symlinks=False) else unlink)(entry.path)
    rmdir(folder)


def sync(path: str) -> None:
    """Makes a file's contents, or a folder's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def sync_tree(folder: str) -> None:
    """Makes everything under `folder` durable, a file at a time."""
    for entry in _list(folder):
        if entry.is_dir(follow_symlinks=False):
            sync_tree(entry.path)
        elif entry.is_file(follow_symlinks=False):
            sync(entry.path)
    sync(folder)


def sync_filesystem(folder: str, descriptor: int) -> None:
    """`sync_tree` for very many files: one call, where the system has it.

    `descriptor` is `folder`, opened before the writes: only errors since then are reported.
    """
    if not _try_libc("syncfs", descriptor):
        sync_tree(folder)


def _try_link(source: str, target: str) -> bool:
    try:
        link(source, target)
    except OSError as error:
        if error.errno not in UNSUPPORTED | TOO_MANY_LINKS:
            raise
        return False
    return True


def _create(path: str) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def _read(path: str) -> BinaryIO:
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW))


def _list(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return list(entries)


def _try_libc(function: str, *arguments: int | bytes | ctypes.c_int64) -> bool:
    """Calls a function that `os` lacks. False if this system or filesystem lacks it."""
    if not hasattr(_libc, function):
        return False
    if getattr(_libc, function)(*arguments) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code))
