"""Takes a run to its end, or back to its start, from wherever it stands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvaudit.core.errors import OperationFailed
from kvaudit.migration.interference import Interference, compare
from kvaudit.migration.journal import Item, Journal
from kvaudit.migration.runs import Phase, Run, clear_litter
from kvaudit.migration.shuttle import Shuttle

_Numbered = Iterable[tuple[int, Item]]


class Restoration(NamedTuple):
    restored: int
    displaced: int
    """Files that stay in the quarantine, because something else has taken their names."""
    interference: Interference


class Transaction:
    """`descriptor` is the cache's folder, locked."""

    def __init__(self, run: Run, journal: Journal, descriptor: int) -> None:
        self._run, self._journal = run, journal
        self._shuttle = Shuttle(run.root, descriptor, journal)

    def finish(self) -> Interference:
        if self._run.phase in (Phase.WITHDRAWING, Phase.RESTORING):
            self._enter(Phase.WITHDRAWING)
            self._withdraw()
        self._enter(Phase.PLACING)
        self._shuttle.open_folders()
        for number, item in self._in_order("new_name", lifting=False):
            if item.new_name and self._shuttle.holds(self._run.held(number), item):
                self._shuttle.move(self._run.held(number), item.new_name)
        self._shuttle.close_folders(as_before=False)
        interference = self.since_planned()
        self._enter(Phase.DONE)
        return interference

    def since_planned(self) -> Interference:
        """How the cache differs from what the run was to make of it."""
        set_aside = 0

        def expected() -> Iterator[tuple[str, int | None]]:
            nonlocal set_aside
            for number, item in self._journal.items():
                if item.new_name and self._shuttle.holds(self._run.held(number), item) is False:
                    set_aside += 1
                elif item.new_name:
                    yield item.new_name, item.stamp

        found = compare(self._run.root, expected(), self._journal.is_copy)
        return found._replace(replaced=found.replaced + set_aside)

    def roll_back(self) -> Restoration:
        shuttle = self._shuttle
        if self._run.phase is Phase.DONE and self._journal.header.indivisible:
            self._refuse_a_mix()
        if self._run.phase in (Phase.PLACING, Phase.DONE, Phase.RECALLING):
            self._enter(Phase.RECALLING)
            for number, item in self._in_order("new_name", lifting=True):
                if (
                    item.new_name
                    and item.new_name != item.name
                    and shuttle.holds(item.new_name, item)
                ):
                    shuttle.move(item.new_name, self._run.held(number))
        self._enter(Phase.RESTORING)
        shuttle.open_folders()
        restored = displaced = 0
        for number, item in self._in_order("name", lifting=False):
            if item.name and shuttle.status(held := self._run.held(number)):
                shuttle.move(held, item.name)
                is_displaced = shuttle.status(held) is not None
                restored, displaced = restored + (not is_displaced), displaced + is_displaced
        shuttle.close_folders(as_before=True)
        before = ((item.name, item.stamp) for _, item in self._journal.items() if item.name)
        interference = compare(self._run.root, before, self._journal.is_copy)
        shuttle.restore_times()
        self._enter(Phase.DISPLACED if displaced else Phase.RESTORED)
        clear_litter(self._run.root)
        shuttle.restore_times(root_only=True)
        return Restoration(restored, displaced, interference)

    def _withdraw(self) -> None:
        """What is invalidated is out of reach for good before anything is renamed."""
        shuttle, is_whole = self._shuttle, True
        for number, item in self._in_order("name", lifting=True):
            is_changed = (
                item.name == item.new_name and shuttle.holds(item.name or "", item) is False
            )
            if item.name and (item.new_name is None or is_changed):
                shuttle.move(item.name, self._run.held(number))
        shuttle.settle()
        for number, item in self._journal.items():
            if item.name and item.new_name not in (None, item.name):
                shuttle.move(item.name, self._run.held(number))
            if self._journal.header.indivisible and item.name:
                place = item.name if item.name == item.new_name else self._run.held(number)
                is_whole &= shuttle.holds(place, item) is True
        if not is_whole:
            self.roll_back()
            raise OperationFailed(f"{self._run.root}: changed while in use; stop what writes to it")

    def _refuse_a_mix(self) -> None:
        for _, item in self._journal.items():
            if item.new_name and item.name is None and not self._shuttle.holds(item.new_name, item):
                raise OperationFailed(
                    f"{self._run.root}: has been rewritten since the run, so a rollback would mix "
                    "two snapshots"
                )

    def _in_order(self, side: str, *, lifting: bool) -> _Numbered:
        """Of files that belong together, the last to appear is the first to go, on either side."""
        if not self._journal.header.indivisible:
            return self._journal.items()
        items = list(self._journal.items())
        rank = {item.new_name: number for number, item in items if item.name is None}
        return sorted(items, key=lambda each: rank.get(getattr(each[1], side), -1), reverse=lifting)

    def _enter(self, phase: Phase) -> None:
        self._shuttle.settle()
        self._run = self._run.enter(phase)
