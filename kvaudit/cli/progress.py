"""A progress bar on standard error, if that is a terminal and the work lasts."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kvaudit.core.progress import LISTENER, Stage

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 0.5
_SECONDS_A_FRAME = 0.1


@contextmanager
def progress_bars() -> Iterator[None]:
    bars: list[_Bar] = []

    @contextmanager
    def listen(stage: Stage) -> Iterator[Callable[[int], None]]:
        bars.append(bar := _Bar(stage))
        try:
            yield bar.advance
        finally:
            bar.close()

    token = LISTENER.set(listen if sys.stderr.isatty() else None)
    try:
        yield
    finally:
        LISTENER.reset(token)
        for bar in bars:  # an error leaves its loop unfinished
            bar.close()


class _Bar:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._done = stage, 0
        self._start = time.monotonic()
        self._due = self._start + QUIET_SECONDS
        self._display: Progress | None = None

    def advance(self, amount: int) -> None:
        self._done += amount
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _SECONDS_A_FRAME
        self._display = self._display or self._open()
        seconds = max(now - self._start, 1e-3)
        pace = f"{self._amount(self._done)}, {self._amount(self._done / seconds)}/s"
        self._display.update(
            self._display.task_ids[0], completed=self._done, pace=pace, refresh=True
        )

    def close(self) -> None:
        if self._display:
            self._display.stop()
            self._display = None

    def _amount(self, count: float) -> str:
        unit = self._stage.unit
        return f"{count / 1e6:,.0f} MB" if unit == "bytes" else f"{count:,.0f} {unit}"

    def _open(self) -> Progress:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TimeRemainingColumn

        columns = "{task.description}", BarColumn(20), "{task.fields[pace]}", TimeRemainingColumn()
        display = Progress(
            *columns, console=Console(stderr=True), transient=True, auto_refresh=False
        )
        display.add_task(self._stage.title, total=self._stage.total, pace="")
        display.start()
        return display
