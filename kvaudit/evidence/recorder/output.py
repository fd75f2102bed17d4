"""The recording on disk, while several sources write to it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from threading import Lock

from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.evidence.recording import Message, Transport, pack_end, pack_header, pack_message


class RecordingFile:
    """A new file, for its owner alone. Nothing is buffered, so a kill cuts one message at most."""

    def __init__(self, path: Path, transport: Transport) -> None:
        self._path = path
        self._lock = Lock()
        self._messages = 0
        self._failure: OSError | None = None
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise InputError(f"{path} exists, and a recording never replaces a file") from None
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{path}: there is no folder {path.parent}") from None
        except OSError as error:
            raise self._failed(error) from None
        self._append(pack_header(transport))
        if self._failure:
            self.close()

    def write(self, source: int, sequence: int | None, payload: bytes) -> None:
        with self._lock:
            self._append(pack_message(Message(source, sequence, payload)))
            if self._failure:
                raise self._failed(self._failure)
            self._messages += 1

    def close(self, *, orderly: bool = False) -> None:
        """Removes the file if it holds no message. Only an orderly stop earns the end mark."""
        if not self._messages:
            with suppress(OSError):
                os.unlink(self._path)
        elif orderly:
            self._append(pack_end())
        for finish in (os.fsync, os.close):
            try:
                finish(self._descriptor)
            except OSError as error:
                self._failure = self._failure or error
        if self._failure:
            raise self._failed(self._failure)

    def _append(self, data: bytes) -> None:
        """Writes nothing after a failure: it would be read as the rest of the cut message."""
        rest = memoryview(data)
        try:
            while rest and not self._failure:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            self._failure = error

    def _failed(self, error: OSError) -> OperationFailed:
        kept = "; what it holds so far can be scanned" if self._messages else ""
        return OperationFailed(f"cannot write {self._path}: {error.strerror}{kept}")
