"""What the recorder asks of each endpoint, whatever its transport."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from threading import Event
from typing import Protocol

Write = Callable[[int | None, bytes], None]
"""Takes a sequence number and a payload, and returns once the system holds them."""


@dataclass
class Tally:
    batches: int = 0
    replayed: int = 0
    """Of `batches`, those that came through a replay socket."""
    missing: int = 0
    """Sequence numbers that were passed over, those before the first batch included."""
    restarts: int = 0
    unknown: int = 0
    """Messages that were not kept, because they have no known shape."""
    failed_polls: int = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


class Source(Protocol):
    tally: Tally

    def run(self, write: Write, stop: Event) -> None:
        """Records until `stop` is set, and then what is still on its way."""

    def interrupt(self) -> None:
        """Called from another thread, over and over, when `run` is slow to return."""

    def warnings(self) -> list[str]:
        """What went wrong, in sentences that hold no credential."""
