"""Expands the folders among some inputs into their files."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvaudit.files.chunks import STDIN
from kvaudit.files.errors import refused, unreadable

_CLUTTER = re.compile(
    r"\.DS_Store|\._.*|__MACOSX|Thumbs\.db|desktop\.ini|\.git|\.git(?:ignore|keep|attributes)"
    r"|\.ipynb_checkpoints|lost\+found|_SUCCESS|\..*\.crc",
    re.IGNORECASE,
)


def files_in(paths: Iterable[str | Path]) -> list[str]:
    """In the order given, and by name within a folder. Each file once, under whatever names."""
    seen: set[object] = set()
    return [file for path in paths for file in _expand(os.fspath(path), seen)]


def _expand(given: str, seen: set[object]) -> Iterator[str]:
    if given == STDIN:
        yield from {given} - seen
        seen.add(given)
        return
    pending, is_empty = [given], True
    while pending:
        path = pending.pop()
        try:
            status = os.stat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            # Some network filesystems give every file the number 0.
            identity = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
            is_new = identity not in seen
            names = sorted(os.listdir(path)) if is_folder and is_new else []
        except OSError as error:
            raise unreadable(path, error) from None
        seen.add(identity)
        is_empty &= is_folder and is_new
        pending += (os.path.join(path, n) for n in reversed(names) if not _CLUTTER.fullmatch(n))
        if path != given and not (is_folder or stat.S_ISREG(status.st_mode)):
            raise refused(path, "is a pipe, a device or a socket, in a folder of logs")
        if is_new and not is_folder:
            yield path
    if is_empty:
        raise refused(given, "the folder holds no file")
