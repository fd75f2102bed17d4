"""Writes an engine's ledger files, without ever making the engine wait for a record."""

from __future__ import annotations

import mmap
import os
import secrets
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from logging import Logger
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from typing import NamedTuple

from kvaudit.evidence.ledger.lines import COUNT_WIDTH, Header, numbered
from kvaudit.files.errors import system_cause

MAX_QUEUED_TOKENS = 1 << 23
_TOKENS_PER_REQUEST = 64
"""What a queued request costs besides its tokens."""
_SYNC_SECONDS = 1.0
_DRAIN_SECONDS = 10.0

MakeLine = Callable[[], bytes]


class _File:
    """It is closed once it is full and its last request has finished."""

    def __init__(self, folder: Path, header: Header) -> None:
        path = (
            folder
            / f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(6)}.jsonl"
        )
        line = header.line()
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.size, self._is_torn = 0, False
        try:
            self.append(line)
            self._header = mmap.mmap(self.descriptor, len(line))
        except OSError:
            path.unlink()
            raise
        self.counts = {"requests": 0, "dropped": 0}
        self._ends = {
            name: line.rindex(f'"{name}": '.encode()) + len(f'"{name}": ') + COUNT_WIDTH
            for name in self.counts
        }

    def append(self, line: bytes) -> None:
        """One write, so that the lines of two threads never mix."""
        data = b"\n" + line if self._is_torn else line
        written = os.write(self.descriptor, data)
        self.size += written
        self._is_torn = written < len(data)
        if self._is_torn:
            raise OSError("the write was cut short")

    def raise_count(self, name: str) -> None:
        """This needs no new space on the disk, and it survives the end of the process."""
        self.counts[name] += 1
        end = self._ends[name]
        self._header[end - COUNT_WIDTH : end] = b"%*d" % (COUNT_WIDTH, self.counts[name])


class Ticket(NamedTuple):
    file: _File
    n: int


class Writer:
    """One thread calls `admit` and `finish`. A thread of the writer's own does the rest."""

    def __init__(self, folder: Path, header: Header, file_bytes: int, logger: Logger) -> None:
        self._folder, self._header, self._file_bytes = folder, header, file_bytes
        self._logger = logger
        self._file = _File(folder, header)
        self._queue: SimpleQueue[tuple[Ticket, MakeLine, int] | Event] = SimpleQueue()
        self._queued = self._written = 0
        """Tokens so far. Each has one thread that adds to it, so neither needs a lock."""
        self._losing, self._has_lost = Lock(), False
        Thread(target=self._run, name="kvaudit-tap", daemon=True).start()

    def admit(self, line: bytes) -> Ticket:
        """Counts a request. If its line cannot be written, its record can still fill the gap."""
        if self._file.size >= self._file_bytes and self._file.counts["requests"]:
            with suppress(OSError):  # The old file goes on, and counts what is lost.
                self._file = _File(self._folder, self._header)
        ticket = Ticket(self._file, self._file.counts["requests"] + 1)
        with suppress(OSError):
            ticket.file.append(numbered(ticket.n, line))
        ticket.file.raise_count("requests")
        return ticket

    def finish(self, ticket: Ticket, line: MakeLine, tokens: int) -> None:
        if self._queued - self._written > MAX_QUEUED_TOKENS:
            self.lose(TimeoutError("too many records wait to be written"), ticket.file)
            return
        self._queued += tokens + _TOKENS_PER_REQUEST
        self._queue.put((ticket, line, tokens + _TOKENS_PER_REQUEST))

    def lose(self, error: Exception, file: _File | None = None) -> None:
        """Marks a gap. Only the first is logged, and without any text that may quote a request."""
        with self._losing:
            (file or self._file).raise_count("dropped")
            is_first, self._has_lost = not self._has_lost, True
        if is_first:
            cause = type(error).__name__
            if isinstance(error, OSError):
                cause = system_cause(error) if error.errno else str(error)
            self._logger.error(
                "kvaudit's tap lost a request (%s). The ledger in %s now has a gap, so it cannot "
                "be used to migrate the cache.",
                cause,
                self._folder,
            )

    def drain(self) -> None:
        self._queue.put(done := Event())
        done.wait(_DRAIN_SECONDS)

    def _run(self) -> None:
        unsynced: set[_File] = set()
        due = time.monotonic() + _SYNC_SECONDS
        while True:
            item = None
            with suppress(Empty):
                item = self._queue.get(timeout=max(due - time.monotonic(), 0))
            unsynced.add(self._file)
            if isinstance(item, tuple):
                unsynced.add(item[0].file)
                self._write(*item)
            if isinstance(item, Event) or time.monotonic() >= due:
                self._sync(unsynced)
                due = time.monotonic() + _SYNC_SECONDS
            if isinstance(item, Event):
                item.set()

    def _write(self, ticket: Ticket, line: MakeLine, tokens: int) -> None:
        try:
            ticket.file.append(numbered(ticket.n, line()))
        except Exception as error:
            self.lose(error, ticket.file)
        self._written += tokens

    def _sync(self, files: set[_File]) -> None:
        while files:
            file = files.pop()
            try:
                os.fsync(file.descriptor)
            except OSError as error:
                self.lose(error, file)
