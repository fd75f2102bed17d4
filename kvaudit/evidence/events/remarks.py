"""What a reader has to say about a stream: one sentence a kind, with a count and a first place."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from kvaudit.core.request import Location


class Gap(Enum):
    """Why events may be missing."""

    JOINED_LATE = "Messages sent before the stream was joined"
    SKIPPED = "Messages missing from the numbering"
    UNFIT = "Events that fit no known form and were left out"
    LOST_PARENT = "Blocks whose parent no event describes"
    NEVER_STORED = "Removals of a hash that was not seen stored"


class Note(Enum):
    RESTART = "Engine restarts, each of which empties its pool"
    OFFLOADED = "Blocks announced by an offload tier, which do not count as live"
    UNDESCRIBED = "Blocks announced without tokens of their own"
    INEXPRESSIBLE = "Blocks that hash something which events do not show in full"


class Remarks:
    def __init__(self, file: str) -> None:
        self.file = file
        self._counts: dict[Gap | Note, int] = {}
        self._first: dict[Gap | Note, int] = {}
        self._cut = False

    def count(self, kind: Gap | Note, line: int, times: int = 1) -> None:
        if times:
            self._counts[kind] = self._counts.get(kind, 0) + times
            self._first[kind] = min(line, self._first.get(kind, line))

    def cut(self) -> None:
        self._cut = True

    @property
    def gaps(self) -> tuple[str, ...]:
        cut = [f"{self.file} is cut short, so its last events may be missing."] * self._cut
        return (*self._sentences(Gap), *cut)

    @property
    def notes(self) -> tuple[str, ...]:
        return self._sentences(Note)

    def _sentences(self, kinds: type[Gap] | type[Note]) -> tuple[str, ...]:
        return tuple(
            f"{kind.value}: {self._counts[kind]:,}, first at "
            f"{Location(self.file, self._first[kind])}."
            for kind in kinds
            if kind in self._counts
        )


class Step(NamedTuple):
    """What happened just before a message."""

    restarted: bool = False
    missed: bool = False


class Sequences:
    """Follows each sender's message numbers, which start from 0 with every engine process."""

    def __init__(self, remarks: Remarks) -> None:
        self._remarks = remarks
        self._next: dict[object, int] = {}

    def step(self, sender: object, number: int, line: int) -> Step:
        expected = self._next.get(sender)
        self._next[sender] = number + 1
        if expected is None:
            self._remarks.count(Gap.JOINED_LATE, line, number)
            return Step()
        restarted = number < expected
        missed = number if restarted else number - expected
        self._remarks.count(Note.RESTART, line, restarted)
        self._remarks.count(Gap.SKIPPED, line, missed)
        return Step(restarted, missed > 0)
