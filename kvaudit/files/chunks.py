"""The bytes of a file or a pipe as they are stored, in chunks."""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count

import zstandard

from kvaudit.files import limits
from kvaudit.files.errors import refused, unreadable

STDIN = "-"
CHUNK_BYTES = 256 << 10


def peek(chunks: Iterable[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """At least the first `size` bytes, if there are that many, and all the chunks again."""
    rest, head = iter(chunks), b""
    try:
        for chunk in rest:
            head += chunk
            if len(head) >= size:
                break
    except Exception as error:  # it belongs after the bytes that came before it
        rest = _failing(error)
    return head, chain([head], rest)


def _failing(error: Exception) -> Iterator[bytes]:
    yield from ()
    raise error


class Source:
    """Can be read any number of times.

    What a pipe delivered is kept in memory, compressed: it holds prompts, so never on disk.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self.label = "<stdin>" if path == STDIN else path
        self.size: int | None = None
        """None for a pipe."""
        self._kept: list[bytes] = []
        self._unread = self._read()
        if path == STDIN:
            return
        try:
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                open(path, "rb").close()
                self.size = status.st_size
            elif not (stat.S_ISFIFO(status.st_mode) or os.path.samefile(path, os.devnull)):
                raise refused(path, "is a device or a socket, and a file or a pipe is needed")
        except OSError as error:
            raise unreadable(path, error) from None

    def chunks(self) -> Iterator[bytes]:
        return self._replay() if self.size is None else self._read()

    def _replay(self) -> Iterator[bytes]:
        packer, unpacker = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()
        for number in count():
            if number < len(self._kept):
                yield unpacker.decompress(self._kept[number])
            elif chunk := next(self._unread, b""):
                self._kept.append(packer.compress(chunk))
                yield chunk
            else:
                return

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
            self._unread = _failing(unreadable(self.label, error))  # or a second reading just ends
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
        error = refused(self.label, "is a pipe, and nothing writes to it")
        self._unread = _failing(error)
        raise error


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)
