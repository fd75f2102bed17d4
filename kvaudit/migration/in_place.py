"""Takes an in-place run to its end, or back to its start. Every step can be repeated."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, starmap
from typing import NamedTuple

from msgspec.structs import replace

from kvaudit.core.changes import CONTROL, Changes, Phase, file_stamp
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.progress import Stage, tracked
from kvaudit.files import disk
from kvaudit.migration.file_mover import Shuttle
from kvaudit.migration.journal import (
    JOURNAL,
    ORIGIN,
    Header,
    Item,
    Journal,
    Run,
    clear_litter,
    encode,
    origin_of,
    runs_of,
)
from kvaudit.migration.other_writers import Interference, changed_in_use, compare
from kvaudit.migration.preflight import Footprint

NO_DATA_LOST = "Nothing is lost: once that is mended, repeat the command, or run `kvaudit rollback`"


_Step = Callable[[str, Item], None]
"""Given the name under which the run holds a file, and the file."""


def prepare(changes: Changes, footprint: Footprint, header: Header) -> Run:
    root = changes.root
    clear_litter(root)
    run = Run(root, max((run.number for run in runs_of(root)), default=0) + 1, Phase.PREPARING)
    try:
        with suppress(FileExistsError):
            disk.mkdir(os.path.join(root, CONTROL))
        disk.mkdir(run.path)
        for shelf in run.shelves(footprint.files):
            disk.mkdir(os.path.join(root, shelf))
        moves = starmap(Item, changes.tracked_moves("Writing the journal"))
        items = chain(list(_write_new_files(changes, run)), moves)
        _write(os.path.join(run.path, ORIGIN), [])
        keystone = changes.new_files[-1].name if changes.indivisible else None
        header = replace(header, origin=origin_of(run), keystone=keystone)
        _write(os.path.join(run.path, JOURNAL), encode(header, footprint.folders, items))
    except BaseException:
        with suppress(OSError):  # The next run clears what this one cannot.
            clear_litter(root)
        raise
    return run


def _write_new_files(changes: Changes, run: Run) -> Iterator[Item]:
    for number, file in enumerate(changes.tracked_new_files()):
        path = os.path.join(run.root, run.held(number))
        _write(path, file.chunks())
        if file.like is not None:
            disk.take_access(path, os.stat(os.path.join(run.root, file.like)))
        yield Item(None, file.name, file_stamp(os.lstat(path)))


def _write(path: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Synced by itself, since not every kernel's `syncfs` reports a failed write."""
    disk.write(path, chunks)
    disk.sync(path)


class Restoration(NamedTuple):
    restored: int
    displaced: int
    """Files that stay in the quarantine, because something else has taken their names."""
    interference: Interference


class Transaction:
    """`descriptor` is the cache's folder, locked. `only` is as for `compare`."""

    def __init__(
        self, run: Run, journal: Journal, descriptor: int, only: str | None = None
    ) -> None:
        self._run, self._journal, self._only = run, journal, only
        self._keystone = journal.header.keystone
        self._shuttle = Shuttle(run.root, descriptor, journal)
        self._restored = 0

    def finish(self) -> Interference:
        self._require_times()
        self._shuttle.inspect(self._run)
        if self._run.phase in (Phase.PREPARING, Phase.WITHDRAWING, Phase.RESTORING):
            self._enter(Phase.WITHDRAWING)
            self._keystone_alone(self._withdraw)
            self._all_others(self._withdraw_if_unsafe)  # out of reach before any rename
            self._all_others(self._withdraw)
        self._enter(Phase.PLACING)
        self._shuttle.open_folders()
        self._all_others(self._place)
        if self._keystone and not all(self._is_ready(*each) for each in self._items()):
            self.roll_back()
            raise changed_in_use(self._run.root)
        self._keystone_alone(self._place)
        self._shuttle.close_folders(as_before=False)
        interference = self.since_planned()
        self._enter(Phase.DONE)
        return interference

    def roll_back(self) -> Restoration:
        root, shuttle = self._run.root, self._shuttle
        shuttle.inspect(self._run)
        if self._run.phase in (Phase.PLACING, Phase.DONE, Phase.RECALLING):
            self._require_times()
            if self._keystone and self._run.phase is Phase.DONE:
                self._require_own_files()
            self._enter(Phase.RECALLING)
            self._keystone_alone(self._recall)
            self._all_others(self._recall)
        self._enter(Phase.RESTORING)
        shuttle.open_folders()
        self._all_others(self._restore)
        if not self._displaced(but=self._keystone):
            self._keystone_alone(self._restore)
        displaced = self._displaced()
        if displaced and self._keystone:
            raise OperationFailed(
                f"{root}: something else has written under a name of the snapshot's own. Move "
                "what it wrote away, and run `kvaudit rollback`"
            )
        shuttle.close_folders(as_before=True)
        before = ((item.name, item.stamp) for _, item in self._items() if item.name)
        interference = compare(root, before, is_copy=self._journal.is_copy)
        shuttle.restore_times()
        self._enter(Phase.DISPLACED if displaced else Phase.RESTORED)
        clear_litter(root)
        shuttle.restore_times(root_only=True)
        return Restoration(self._restored, displaced, interference)

    def since_planned(self) -> Interference:
        """How the cache and the quarantine differ from what the run was to make of them."""
        replaced = evicted = 0

        def expected() -> Iterator[tuple[str, int | None]]:
            nonlocal replaced, evicted
            for held, item in self._items():
                is_audited = self._shuttle.holds(held, item)
                if is_audited is False:
                    replaced += 1
                elif item.new_name:
                    yield item.new_name, item.stamp
                elif is_audited is None:
                    evicted += 1

        seen = compare(self._run.root, expected(), is_copy=self._journal.is_copy, only=self._only)
        return Interference(seen.added, seen.replaced + replaced, seen.evicted + evicted)

    def _withdraw(self, held: str, item: Item) -> None:
        if item.name and item.moves:
            self._shuttle.move(item.name, held)

    def _withdraw_if_unsafe(self, held: str, item: Item) -> None:
        """Takes what is invalidated, and what was to stay but is not the file that was audited."""
        if item.name is None:
            return
        is_replaced = not item.moves and self._shuttle.holds(item.name, item) is False
        if item.new_name is None or is_replaced:
            self._shuttle.move(item.name, held)

    def _place(self, held: str, item: Item) -> None:
        if item.new_name and self._shuttle.holds(held, item):
            self._shuttle.move(held, item.new_name)

    def _recall(self, held: str, item: Item) -> None:
        shuttle = self._shuttle
        if item.new_name and item.moves and shuttle.holds(item.new_name, item):
            shuttle.move(item.new_name, held)
            if shuttle.holds(held, item) is False:  # replaced between the look and the move
                shuttle.move(held, item.new_name)

    def _restore(self, held: str, item: Item) -> None:
        if item.name:
            self._restored += self._shuttle.move(held, item.name)

    def _is_ready(self, held: str, item: Item) -> bool:
        """Whether the file is as audited, and where it has to be before the keystone is set."""
        if item.new_name == self._keystone and self._shuttle.status(self._keystone or "") is None:
            return bool(self._shuttle.holds(held, item))
        return bool(self._shuttle.holds(item.new_name or held, item))

    def _displaced(self, but: str | None = None) -> int:
        waiting = (held for held, item in self._items() if item.name not in (None, but))
        return sum(self._shuttle.status(held) is not None for held in waiting)

    def _require_own_files(self) -> None:
        for _, item in self._items():
            if item.name is None and item.new_name and not self._shuttle.holds(item.new_name, item):
                raise OperationFailed(
                    f"{self._run.root}: has been rewritten since the run, so a rollback would mix "
                    "two snapshots"
                )

    def _require_times(self) -> None:
        if not self._journal.has_times:
            raise InputError(
                f"{self._run.root}: its files' times have changed since the run, as in a copy, so "
                "none can be told from a replaced one. Use the original, or copy that with `cp -a`"
            )

    def _keystone_alone(self, step: _Step) -> None:
        if self._keystone:
            self._each(step, is_keystone=True)

    def _all_others(self, step: _Step) -> None:
        self._each(step, is_keystone=False)

    def _each(self, step: _Step, *, is_keystone: bool) -> None:
        """Durable on return."""
        stage = Stage(self._run.phase.value.capitalize(), "files", self._journal.count)
        for held, item in tracked(self._items(), stage):
            if ((item.name or item.new_name) == self._keystone) == is_keystone:
                step(held, item)
        self._shuttle.settle()

    def _items(self) -> Iterator[tuple[str, Item]]:
        return ((self._run.held(number), item) for number, item in enumerate(self._journal.items()))

    def _enter(self, phase: Phase) -> None:
        self._shuttle.settle()
        self._run = self._run.enter(phase)
