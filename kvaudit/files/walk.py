"""Lists the files in a cache's folder, and checks that no name leads out of it."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from kvaudit.core.changes import CONTROL, file_stamp
from kvaudit.core.errors import InputError, OperationFailed

T = TypeVar("T")
R = TypeVar("R")

_READERS = 4
_NAME = attrgetter("name")


def parent(name: str) -> str:
    return name.rpartition("/")[0]


def check_name(name: str, folder: Path) -> None:
    padded = f"/{name}/"
    is_plain = not ("/../" in padded or "/./" in padded or "//" in padded or "\0" in padded)
    if not is_plain or f"/{CONTROL}/" in padded[:-1]:
        raise InputError(f"{folder}: a file's name is not a plain path inside the folder")


def not_a_folder(root: Path) -> OperationFailed:
    """It names no folder but the root, since a name can hold a salt."""
    return OperationFailed(
        f"{root}: kvaudit needs a subfolder at a path where there is a link or a file. Move it away"
    )


class File(NamedTuple):
    name: str
    size: int
    """-1 for anything but a regular file."""
    stamp: int
    links_to_folder: bool
    modified: float | None = None
    """In Unix seconds, if known."""


def walk(root: Path, nested: list[str] | None = None) -> Iterator[File]:
    """Everything under `root` that is not a folder, in a fixed order. Links are not followed.

    Subfolders that have a control folder of their own are appended to `nested`.
    """
    top, pending = os.path.join(root, ""), [""]
    while pending:  # vLLM has almost a folder for each file, so this loop must stay lean
        folder, first_inner = pending.pop(), len(pending)
        try:
            for item in sorted(os.scandir(top + folder), key=_NAME):
                if not item.is_dir(follow_symlinks=False):
                    if file := _file(folder, item):
                        yield file
                elif item.name != CONTROL:
                    pending.append(f"{folder}{item.name}/")
                elif folder and nested is not None:
                    nested.append(folder)
        except FileNotFoundError:
            continue  # evicted while we were listing
        except OSError as error:
            raise OperationFailed(f"cannot list all of {root}: {error.strerror}") from None
        if len(pending) > first_inner + 1:
            pending[first_inner:] = reversed(pending[first_inner:])


def _file(folder: str, item: os.DirEntry[str]) -> File | None:
    try:
        status = item.stat(follow_symlinks=False)
    except FileNotFoundError:
        return None
    if stat.S_ISREG(status.st_mode):
        return File(folder + item.name, status.st_size, file_stamp(status), False, status.st_mtime)
    return File(folder + item.name, -1, file_stamp(status), os.path.isdir(item.path))


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
    """Yields the results in order. Closing it cancels the calls that have not started."""
    pool = ThreadPoolExecutor(_READERS)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
