"""When a pipe closes or a signal arrives, the exit code stays right and the cleanup runs."""

from __future__ import annotations

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class _Output(io.FileIO):
    """Discards all output after a failed write, and raises that failure unless it is `ignored`."""

    def __init__(self, descriptor: int, ignored: type[OSError]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._ignored = ignored
        self.has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.has_failed else super().write(data)
        except OSError as error:
            self.has_failed = True
            if not isinstance(error, self._ignored):
                raise
            return len(data)


@contextmanager
def standard_streams() -> Iterator[None]:
    """Hides a closed pipe from Typer and rich. They would exit 1, which here means findings."""
    out = _guarded(sys.stdout, sys.__stdout__, BrokenPipeError)
    err = _guarded(sys.stderr, sys.__stderr__, OSError)  # there is nowhere to report its failure
    with redirect_stdout(out), redirect_stderr(err):
        yield


def _guarded(stream: TextIO | None, original: TextIO | None, ignored: type[OSError]) -> TextIO:
    if stream is not None and stream is not original:  # the caller has redirected it
        return stream
    descriptor = stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY)
    return io.TextIOWrapper(
        io.BufferedWriter(_Output(descriptor, ignored)),
        encoding=stream.encoding if stream else None,
        errors="backslashreplace",  # a name may not fit the terminal's encoding
        line_buffering=bool(stream and (stream.line_buffering or _is_unbuffered(stream))),
    )


def _is_unbuffered(stream: TextIO) -> bool:
    return getattr(stream, "write_through", False)


def stdout_is_closed() -> bool:
    """Whether the reader of standard output has gone, as in `kvaudit hash ... | head`."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return isinstance(raw, _Output) and raw.has_failed


def ending_signals() -> list[signal.Signals]:
    """SIGTERM and SIGHUP, unless the signal is ignored, as SIGHUP is under `nohup`."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [number for number in _ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def signals_as_ctrl_c() -> Iterator[None]:
    """SIGTERM and SIGHUP clean up as Ctrl-C does. The exit code is 128 plus their number."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        if not received:  # `timeout` and systemd send a second one, which must not stop the cleanup
            received.append(number)
            raise KeyboardInterrupt

    earlier = {number: signal.signal(number, interrupt) for number in ending_signals()}
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if received:
            sys.exit(128 + received[0])
