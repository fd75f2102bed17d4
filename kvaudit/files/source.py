"""Reads the raw bytes of a file or a pipe, and lists the files in a folder of inputs."""

from __future__ import annotations

import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count
from pathlib import Path

import zstandard

from kvaudit.core.errors import KvauditError
from kvaudit.files import limits
from kvaudit.files.errors import refused, unreadable

STDIN = "-"
CHUNK_BYTES = 256 << 10

_IGNORED_NAMES = re.compile(
    r"\.DS_Store|\._.*|__MACOSX|Thumbs\.db|desktop\.ini|\.git|\.git(?:ignore|keep|attributes)"
    r"|\.ipynb_checkpoints|lost\+found|_SUCCESS|\..*\.crc",
    re.IGNORECASE,
)


def peek(chunks: Iterable[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """At least the first `size` bytes, if there are that many, and all the chunks again."""
    rest, head = iter(chunks), b""
    try:
        for chunk in rest:
            head += chunk
            if len(head) >= size:
                break
    except Exception as error:  # raised later, after the bytes before it
        rest = _failing(error)
    return head, chain([head], rest)


def _failing(error: Exception) -> Iterator[bytes]:
    yield from ()
    raise error


class Source:
    """A file or a pipe that can be read any number of times.

    A pipe's data is kept compressed in memory. It holds prompts, so it never goes to disk.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self.label = "<stdin>" if path == STDIN else path
        self.size: int | None = None
        """None for a pipe."""
        self._kept: list[bytes] = []
        self._unread = self._read()
        self._error: KvauditError | None = None
        if path == STDIN:
            return
        try:
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                open(path, "rb").close()
                self.size = status.st_size
            elif not (stat.S_ISFIFO(status.st_mode) or os.path.samefile(path, os.devnull)):
                raise refused(path, "is a device or a socket. Give a file or a pipe")
        except OSError as error:
            raise unreadable(path, error) from None

    def chunks(self) -> Iterator[bytes]:
        return self._replay() if self.size is None else self._read()

    def _replay(self) -> Iterator[bytes]:
        packer, unpacker = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()
        for number in count():
            if number < len(self._kept):
                yield unpacker.decompress(self._kept[number])
            elif chunk := self._next_from_pipe():
                self._kept.append(packer.compress(chunk))
                yield chunk
            else:
                return

    def _next_from_pipe(self) -> bytes:
        """Every reading ends in the pipe's error, or a later one would take the rest for empty."""
        if self._error:
            raise self._error
        try:
            return next(self._unread, b"")
        except KvauditError as error:
            self._error = error
            raise

    def _read(self) -> Iterator[bytes]:
        try:
            if self._path == STDIN:
                yield from iter(partial(sys.stdin.buffer.read, CHUNK_BYTES), b"")
                return
            with open(self._path, "rb", opener=_without_waiting) as file:
                is_pipe = stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
                if is_pipe and (first := self._await_writer(file.fileno())):
                    yield first
                os.set_blocking(file.fileno(), True)
                yield from iter(partial(file.read, CHUNK_BYTES), b"")
        except OSError as error:
            raise unreadable(self.label, error) from None

    def _await_writer(self, descriptor: int) -> bytes:
        """A pipe without a writer reads as empty; one whose writer is silent would block."""
        deadline = time.monotonic() + limits.PIPE_WAIT_SECONDS
        while time.monotonic() < deadline:
            try:
                if first := os.read(descriptor, CHUNK_BYTES):
                    return first
            except BlockingIOError:
                return b""
            time.sleep(0.01)
        raise refused(self.label, "is a pipe, and nothing writes to it")


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def files_in(paths: Iterable[str | Path]) -> list[str]:
    """In the order given, and by name within a folder. A file with two names comes once."""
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
        pending += (
            os.path.join(path, n) for n in reversed(names) if not _IGNORED_NAMES.fullmatch(n)
        )
        if path != given and not (is_folder or stat.S_ISREG(status.st_mode)):
            raise refused(
                path,
                "is a pipe, a device or a socket. A folder of logs must hold only files and "
                "folders",
            )
        if is_new and not is_folder:
            yield path
    if is_empty:
        raise refused(given, "the folder holds no file")
