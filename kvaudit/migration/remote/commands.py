"""The applier for a server, and its `rollback` and `purge`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from kvaudit.core.changes import HALF_MIGRATED, Amount, Changes, Phase
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.findings import Notice
from kvaudit.core.progress import Stage, tracked
from kvaudit.files.errors import reporting_disk_errors
from kvaudit.migration.appliers import Journalled
from kvaudit.migration.in_place import NO_DATA_LOST
from kvaudit.migration.journal import Header, Run, delete_obsolete_runs, runs_of
from kvaudit.migration.other_writers import locked
from kvaudit.migration.quarantine import PurgeResult, RollbackResult, roll_back_latest
from kvaudit.migration.remote.journal import (
    Batch,
    RemoteJournal,
    unfinished_run_notices,
    write_journal,
)
from kvaudit.migration.remote.transaction import RemoteTransaction, plan_batches, stamped
from kvaudit.stores.remote.server import Server
from kvaudit.stores.remote.target import ASIDE

_BATCH = 1000


@contextmanager
def lock_store(folder: Path, url: str, *, exclusive: bool) -> Iterator[None]:
    """Locks the store's journal folder. A dry run creates none."""
    if not (exclusive or folder.is_dir()):
        yield
        return
    with reporting_disk_errors(folder.parent, "Name a folder for the journal with --journal"):
        for each in (folder.parent, folder):
            os.makedirs(each, 0o700, exist_ok=True)
    with locked(folder, exclusive=exclusive, label=url):
        yield


@dataclass(kw_only=True)
class InServer(Journalled):
    """Changes a server's objects in place. `root` is the store's journal folder."""

    server: Server
    is_entry: Callable[[str], bool]

    def refuse_unfinished(self, nested: Iterable[str] = ()) -> None:
        if notices := unfinished_run_notices(self.root, self.label):
            raise InputError(notices[0].text.removesuffix("."))

    def preflight(self, changes: Changes) -> tuple[Notice, ...]:
        self._plan(changes)
        return ()

    def _plan(self, changes: Changes) -> list[Batch]:
        batches = plan_batches(changes)
        new_names = (item.new_name for batch in batches for item in batch.items if item.new_name)
        if not all(map(self.server.can_hold, new_names)):
            raise InputError(
                f"{self.label}: kvaudit cannot write some of the new names here, such as those of "
                "a model whose name starts with /. Nothing was changed. Start the new release on "
                "an empty cache"
            )
        return batches

    def _prepare(self, changes: Changes, header: Callable[[], Header]) -> Run | None:
        batches = self._plan(changes)
        names = [batch.items[0].name for batch in batches if batch.items]
        if not names:
            return None
        with _advising("Nothing was changed"):
            self.server.delete([f"{ASIDE}trial"])  # a user who may not write fails here
            if self.server.is_bucket and None in self.server.sizes(names[:1]):
                raise OperationFailed(
                    f"{self.label}: a listed object cannot be opened, as happens if its key "
                    "starts with /"
                )
            count = sum(len(batch.items) for batch in batches)
            return write_journal(self.root, header(), count, stamped(self.server, batches, count))

    @contextmanager
    def _open(self, run: Run) -> Iterator[RemoteTransaction]:
        def is_ours(name: str) -> bool:
            return (self.only or "") in name and self.is_entry(name)

        with closing(RemoteJournal(run)) as journal, _advising(NO_DATA_LOST):
            yield RemoteTransaction(run, journal, self.server, is_ours)

    def _quarantined(self, run: Run) -> Amount:
        with closing(RemoteJournal(run)) as journal:
            return _amount(_set_aside(self.server, journal.prefix))


def rollback(server: Server, folder: Path, url: str) -> RollbackResult:
    def undo(run: Run) -> tuple[int, list[str]]:
        with closing(RemoteJournal(run)) as journal:
            transaction = RemoteTransaction(run, journal, server, lambda name: False)
            restored, displaced, evicted = transaction.roll_back()
        notes = {
            f"Objects that could not be restored, because they were evicted: {evicted:,}.": evicted,
            "Objects that could not be restored, because newer objects now have their names: "
            f"{displaced:,}. They stay set aside until `kvaudit purge`.": displaced,
        }
        return restored, [note for note, count in notes.items() if count]

    with reporting_disk_errors(folder, NO_DATA_LOST):
        if not runs_of(folder):
            raise InputError(
                f"{url}: {folder.parent} has no journal of a run on this store. It may have been "
                "purged. If the run had --journal DIR, pass that too"
            )
        with lock_store(folder, url, exclusive=True), _advising(NO_DATA_LOST):
            return roll_back_latest(folder, url, undo)


def purge(server: Server, folder: Path, url: str) -> PurgeResult:
    """Deletes all that is set aside, also by a run whose journal is lost or on another machine."""
    advice = "Fix the error and run `kvaudit purge` again"
    with lock_store(folder, url, exclusive=True), reporting_disk_errors(folder, advice):
        runs = runs_of(folder)
        if any(run.phase.is_midway for run in runs):
            raise InputError(f"{HALF_MIGRATED.format(url)} A purge now would delete sound entries")
        with _advising(advice):
            sizes = _set_aside(server, ASIDE)
            names = list(sizes)
            if server.is_bucket and not (runs or names):
                _refuse_wrong_prefix(server)
            is_versioned = server.keeps_deleted(names)
            for run in runs:
                run.enter(Phase.PURGING)
            batches = [names[first : first + _BATCH] for first in range(0, len(names), _BATCH)]
            for batch in tracked(batches, Stage("Purging", "objects", len(names)), len):
                server.delete(batch)
        delete_obsolete_runs(folder)
    count, pages = max(len(runs), len({name.split("/")[1] for name in names})), _amount(sizes)
    result = PurgeResult(url, count, pages.entries, pages.bytes, pages=pages)
    return replace(result, versioned=is_versioned)


def _refuse_wrong_prefix(server: Server) -> None:
    """Exit 0 would tell a script that the pages are gone."""
    if any(f"/{ASIDE}" in name for page in server.names() for name in page):
        raise InputError(
            f"{server.label} has no quarantine, but a prefix in it has. Nothing was purged. Name "
            "the prefix that was changed with --in-place"
        )


def _set_aside(server: Server, prefix: str) -> dict[str, int]:
    return {file.name: file.size for file in server.files(lambda name: True, prefix)}


def _amount(sizes: dict[str, int]) -> Amount:
    return Amount(len(sizes), sum(sizes.values()))


@contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except OperationFailed as error:
        raise OperationFailed(f"{error}. {advice}") from None
