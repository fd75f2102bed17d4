"""Prepares an in-place run, finishes it, or rolls it back. Every step can be repeated."""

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
from kvaudit.migration.file_mover import FileMover
from kvaudit.migration.journal import (
    JOURNAL,
    ORIGIN,
    Header,
    Item,
    Journal,
    Run,
    delete_obsolete_runs,
    encode,
    next_run,
    origin_of,
)
from kvaudit.migration.other_writers import Interference, changed_in_use, compare
from kvaudit.migration.preflight import Footprint

NO_DATA_LOST = (
    "No data was lost. Fix the error and run the same command again, or run `kvaudit rollback`"
)


_Step = Callable[[str, Item], None]
"""Takes a file's name in the run's folder, and its item."""


def prepare_run(changes: Changes, footprint: Footprint, header: Header) -> Run:
    """Writes the journal and the new files into a new run's folder. The cache is unchanged."""
    root = changes.root
    run = next_run(root)
    try:
        with suppress(FileExistsError):
            disk.mkdir(os.path.join(root, CONTROL))
        disk.mkdir(run.path)
        for holder in run.holding_folders(footprint.files):
            disk.mkdir(os.path.join(root, holder))
        moves = starmap(Item, changes.tracked_moves("Writing the journal"))
        items = chain(list(_write_new_files(changes, run)), moves)
        _write(os.path.join(run.path, ORIGIN), [])
        manifest = changes.new_files[-1].name if changes.indivisible else None
        dropped = changes.dropped.entries, changes.dropped.bytes
        header = replace(header, origin=origin_of(run), keystone=manifest, dropped=dropped)
        _write(os.path.join(run.path, JOURNAL), encode(header, footprint.folders, items))
    except BaseException:
        with suppress(OSError):  # The next run deletes whatever is left.
            delete_obsolete_runs(root)
        raise
    return run


def _write_new_files(changes: Changes, run: Run) -> Iterator[Item]:
    for number, file in enumerate(changes.tracked_new_files()):
        path = os.path.join(run.root, run.holding_name(number))
        _write(path, file.chunks())
        if file.like is not None:
            disk.take_access(path, os.stat(os.path.join(run.root, file.like)))
        yield Item(None, file.name, file_stamp(os.lstat(path)))


def _write(path: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Syncs the file itself, because not every kernel's `syncfs` reports a failed write."""
    disk.write(path, chunks)
    disk.sync(path)


class RollbackCounts(NamedTuple):
    restored: int
    displaced: int
    """Files that stay in the quarantine, because something else has taken their names."""
    interference: Interference


class Transaction:
    """One run's steps. `descriptor` is the cache's locked folder. For `only`, see `compare`."""

    def __init__(
        self, run: Run, journal: Journal, descriptor: int, only: str | None = None
    ) -> None:
        self._run, self._journal, self._only = run, journal, only
        self.header, self._manifest = journal.header, journal.header.keystone
        self._mover = FileMover(run.root, descriptor, journal)
        self._restored = 0

    def finish(self) -> Interference:
        self._require_times()
        self._mover.check_folders(self._run)
        if self._run.phase in (Phase.PREPARING, Phase.WITHDRAWING, Phase.RESTORING):
            self._enter(Phase.WITHDRAWING)
            self._on_manifest(self._withdraw)
            self._on_other_files(self._withdraw_if_unsafe)  # so no engine hits them from now on
            self._on_other_files(self._withdraw)
        self._enter(Phase.PLACING)
        self._mover.create_folders()
        self._on_other_files(self._place)
        if self._manifest and not all(self._is_ready(*each) for each in self._items()):
            self.roll_back()
            raise changed_in_use(self._run.root)
        self._on_manifest(self._place)
        self._mover.remove_empty_folders(keep_old=False)
        interference = self.find_interference()
        self._enter(Phase.DONE)
        return interference

    def roll_back(self) -> RollbackCounts:
        root, mover = self._run.root, self._mover
        mover.check_folders(self._run)
        if self._run.phase in (Phase.PLACING, Phase.DONE, Phase.RECALLING):
            self._require_times()
            if self._manifest and self._run.phase is Phase.DONE:
                self._require_own_files()
            self._enter(Phase.RECALLING)
            self._on_manifest(self._recall)
            self._on_other_files(self._recall)
        self._enter(Phase.RESTORING)
        mover.create_folders()
        self._on_other_files(self._restore)
        if not self._displaced(but=self._manifest):
            self._on_manifest(self._restore)
        displaced = self._displaced()
        if displaced and self._manifest:
            raise OperationFailed(
                f"{root}: another process has written a file under one of the snapshot's names. "
                "Move that file away, and run `kvaudit rollback`"
            )
        mover.remove_empty_folders(keep_old=True)
        before = ((item.name, item.stamp) for _, item in self._items() if item.name)
        interference = compare(root, before, is_copy=self._journal.is_copy)
        mover.restore_times()
        self._enter(Phase.DISPLACED if displaced else Phase.RESTORED)
        delete_obsolete_runs(root)
        mover.restore_times(root_only=True)
        return RollbackCounts(self._restored, displaced, interference)

    def find_interference(self) -> Interference:
        """How the cache and the quarantine differ from the planned result."""
        replaced = evicted = 0

        def expected() -> Iterator[tuple[str, int | None]]:
            nonlocal replaced, evicted
            for held, item in self._items():
                is_audited = self._mover.is_as_audited(held, item)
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
            self._mover.move(item.name, held)

    def _withdraw_if_unsafe(self, held: str, item: Item) -> None:
        """Withdraws an invalidated file, or a kept one that was replaced after the audit."""
        if item.name is None:
            return
        is_replaced = not item.moves and self._mover.is_as_audited(item.name, item) is False
        if item.new_name is None or is_replaced:
            self._mover.move(item.name, held)

    def _place(self, held: str, item: Item) -> None:
        if item.new_name and self._mover.is_as_audited(held, item):
            self._mover.move(held, item.new_name)

    def _recall(self, held: str, item: Item) -> None:
        mover = self._mover
        if item.new_name and item.moves and mover.is_as_audited(item.new_name, item):
            mover.move(item.new_name, held)
            if mover.is_as_audited(held, item) is False:  # replaced just before the move
                mover.move(held, item.new_name)

    def _restore(self, held: str, item: Item) -> None:
        if item.name:
            self._restored += self._mover.move(held, item.name)

    def _is_ready(self, held: str, item: Item) -> bool:
        """Whether the file is as audited, and where it must be before the manifest is placed."""
        if item.new_name == self._manifest and self._mover.status(self._manifest or "") is None:
            return bool(self._mover.is_as_audited(held, item))
        return bool(self._mover.is_as_audited(item.new_name or held, item))

    def _displaced(self, but: str | None = None) -> int:
        """Counts the files that could not get their old names back."""
        waiting = (held for held, item in self._items() if item.name not in (None, but))
        return sum(self._mover.status(held) is not None for held in waiting)

    def _require_own_files(self) -> None:
        """The files that the run created must be unchanged."""
        for _, item in self._items():
            if (
                item.name is None
                and item.new_name
                and not self._mover.is_as_audited(item.new_name, item)
            ):
                raise OperationFailed(
                    f"{self._run.root}: has been rewritten since the run, so a rollback would mix "
                    "two snapshots"
                )

    def _require_times(self) -> None:
        if not self._journal.has_times:
            raise InputError(
                f"{self._run.root}: its files' modification times have changed since the run, as "
                "happens in a copy, so kvaudit cannot tell which files were replaced. Use the "
                "original folder, or copy it with `cp -a`"
            )

    def _on_manifest(self, step: _Step) -> None:
        if self._manifest:
            self._each(step, is_manifest=True)

    def _on_other_files(self, step: _Step) -> None:
        self._each(step, is_manifest=False)

    def _each(self, step: _Step, *, is_manifest: bool) -> None:
        """Applies the step to each file, then syncs."""
        stage = Stage(self._run.phase.value.capitalize(), "files", self._journal.count)
        for held, item in tracked(self._items(), stage):
            if ((item.name or item.new_name) == self._manifest) == is_manifest:
                step(held, item)
        self._mover.sync()

    def _items(self) -> Iterator[tuple[str, Item]]:
        return (
            (self._run.holding_name(number), item)
            for number, item in enumerate(self._journal.items())
        )

    def _enter(self, phase: Phase) -> None:
        self._mover.sync()
        self._run = self._run.enter(phase)
