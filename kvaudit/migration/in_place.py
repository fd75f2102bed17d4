"""Takes an in-place run to its end, or back to its start. Every step can be repeated."""

from __future__ import annotations

import errno
import filecmp
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvaudit.core.changes import Phase, file_stamp, same_stamp
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.progress import Stage, tracked
from kvaudit.files import disk
from kvaudit.files.walk import not_a_folder, parent
from kvaudit.migration.journal import Folder, Item, Journal, Run, clear_litter
from kvaudit.migration.other_writers import Interference, changed_in_use, compare

NO_DATA_LOST = "Nothing is lost: once that is mended, repeat the command, or run `kvaudit rollback`"


class Shuttle:
    def __init__(self, root: Path, descriptor: int, journal: Journal) -> None:
        self._root, self._descriptor, self._journal = root, descriptor, journal
        self._prefix = os.path.join(root, "")
        self._real_folders = {""}
        self._is_settled = False  # a process that was killed may have left writes in memory

    def inspect(self, run: Run) -> None:
        """Refuses links in place of folders, and makes up for a copy that left out empty ones."""
        for folder in self._journal.folders:
            self._is_folder(folder.name)
        shelves = run.shelves(self._journal.count)
        for missing in [shelf for shelf in shelves if not self._is_folder(shelf)]:
            disk.mkdir(self._to_write(missing))

    def status(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self._path(name))
        except FileNotFoundError:
            return None

    def holds(self, name: str, item: Item) -> bool | None:
        """Whether the file of that name is the item as it was audited. None if there is none."""
        status = self.status(name)
        if status is None:
            return None
        is_copy = self._journal.is_copy
        return item.stamp is None or same_stamp(item.stamp, file_stamp(status), is_copy=is_copy)

    def move(self, name: str, new_name: str) -> bool:
        """False, with nothing done, if no file has `name` or another has `new_name`."""
        status = self.status(name)
        if status is None or stat.S_ISDIR(status.st_mode):
            return False
        source, target = self._to_write(name), self._to_write(new_name)
        try:
            disk.rename(source, target)
        except FileNotFoundError:
            if os.path.lexists(source):
                raise
            return False
        except FileExistsError:
            # Where a rename is a link and an unlink, an interruption leaves both names.
            if not self._is_one_file(source, target):
                return False
            disk.sync(os.path.dirname(target))
            disk.unlink(source)
        return True

    def settle(self) -> None:
        """Makes all that was done so far durable."""
        if not self._is_settled:
            disk.sync_filesystem(str(self._root), self._descriptor)
            self._is_settled = True

    def open_folders(self) -> None:
        """Creates the journal's folders that are missing, durably."""
        for folder in self._journal.folders:
            if not self._is_folder(folder.name):
                disk.mkdir(self._to_write(folder.name))
        for folder in self._journal.folders:
            if folder.name and self._is_unfinished(folder):
                disk.take_access(self._to_write(folder.name), folder)
        self.settle()

    def close_folders(self, *, as_before: bool) -> None:
        """Removes empty ones: to one engine a folder is an entry."""
        for folder in reversed(self._journal.folders):
            if folder.name and not (as_before and folder.existed):
                self._remove_if_empty(folder.name)

    def restore_times(self, *, root_only: bool = False) -> None:
        for folder in self._journal.folders:
            if folder.existed and not (root_only and folder.name):
                with suppress(PermissionError, FileNotFoundError):  # only an owner may set times
                    disk.take_times(self._to_write(folder.name), folder)

    def _is_one_file(self, first: str, second: str) -> bool:
        """A copy of the cache may have made two files of one that had two names."""
        ours, theirs = os.lstat(first), os.lstat(second)
        return os.path.samestat(ours, theirs) or (
            self._journal.is_copy
            and stat.S_ISREG(ours.st_mode & theirs.st_mode)
            and same_stamp(file_stamp(ours), file_stamp(theirs), is_copy=True)
            and filecmp.cmp(first, second, shallow=False)
        )

    def _is_unfinished(self, folder: Folder) -> bool:
        """Whether it is as `mkdir` left it: for its owner alone, and with no file in it."""
        path = self._path(folder.name)
        status = os.lstat(path)
        access = status.st_mode, status.st_uid, status.st_gid
        if status.st_mode & 0o077 or access == (folder.st_mode, folder.st_uid, folder.st_gid):
            return False
        return not any(files for _, _, files in os.walk(path))

    def _remove_if_empty(self, name: str) -> None:
        try:
            disk.rmdir(self._to_write(name))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ENOTDIR):
                raise
        self._real_folders.discard(name)

    def _to_write(self, name: str) -> str:
        self._is_settled = False
        return self._path(name)

    def _path(self, name: str) -> str:
        self._is_folder(parent(name))
        return self._prefix + name

    def _is_folder(self, name: str) -> bool:
        """False if it is missing. A symbolic link in its place could lead out of the cache."""
        if name not in self._real_folders:
            status = self.status(name)
            if status is None:
                return False
            if not stat.S_ISDIR(status.st_mode):
                raise not_a_folder(self._root)
            self._real_folders.add(name)
        return True


_Step = Callable[[str, Item], None]
"""Given the name under which the run holds a file, and the file."""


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
