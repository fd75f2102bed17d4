"""Runs the sources side by side, so that one that waits holds up no other."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial
from threading import Event

from kvaudit.evidence.recorder.output import RecordingFile
from kvaudit.evidence.recorder.source import Source

GRACE_SECONDS = 10.0
"""How long a source may take, after the stop, to write what is on its way."""

_TICK_SECONDS = 0.05


def run_sources(sources: Sequence[Source], file: RecordingFile, done: Callable[[], bool]) -> None:
    """Records until `done` says so or a source fails, and closes the file."""
    stop, orderly = Event(), False
    try:
        with ThreadPoolExecutor(len(sources)) as pool:
            runs = []
            try:
                for number, source in enumerate(sources):
                    runs.append(pool.submit(source.run, partial(file.write, number), stop))
                while not done() and not wait(runs, _TICK_SECONDS, FIRST_COMPLETED).done:
                    pass
            finally:
                stop.set()
                deadline = time.monotonic() + GRACE_SECONDS
                while wait(runs, _TICK_SECONDS).not_done:
                    for source in sources if time.monotonic() > deadline else ():
                        source.interrupt()
        for run in runs:
            run.result()
        orderly = True
    finally:
        file.close(orderly=orderly)
