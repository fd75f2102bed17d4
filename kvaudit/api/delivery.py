"""Where the result of `migrate` or `invalidate` goes: to a new folder, in place, or nowhere."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from kvaudit.api.halfway import standing_of
from kvaudit.api.memory import Memory
from kvaudit.api.migration import Migration
from kvaudit.api.options import Options, PathLike
from kvaudit.api.quarantine import resumable
from kvaudit.core.changes import Changes
from kvaudit.core.errors import InputError, KvauditError, OperationFailed
from kvaudit.core.phases import Phase
from kvaudit.core.result import ScanResult
from kvaudit.migration.in_place import Transaction
from kvaudit.migration.interference import Interference
from kvaudit.migration.journal import Journal
from kvaudit.migration.lock import locked
from kvaudit.migration.output import check_distinct
from kvaudit.migration.preflight import Footprint, check_in_place, check_out
from kvaudit.migration.preparation import prepare
from kvaudit.migration.publish import check_destination, publish_changes
from kvaudit.migration.runs import Run, clear_litter, runs_of
from kvaudit.stores.target import Target, read_only

_FINISHED = "This finished an interrupted run."
_DONE_ALREADY = "It was done already, so nothing changed."
_UNTOUCHED = "Nothing was changed"


@dataclass(frozen=True)
class Where:
    out: PathLike | None
    in_place: bool
    dry_run: bool


@contextmanager
def delivery(source: Path, where: Where, options: Options, intent: object) -> Iterator[Delivery]:
    """Refuses, before any long work, what could not be delivered, and locks the cache.

    `intent` is all else that decides what the command does.
    """
    if where.out is None and not (where.in_place or where.dry_run):
        raise InputError("say where the result goes: --out DIR, --in-place or --dry-run")
    if where.out is not None and where.in_place:
        raise InputError("--out and --in-place exclude each other")
    check_distinct({"--entries": options.entries, "--out": where.out})
    with ExitStack() as stack:
        descriptor = -1
        if source.is_dir():
            if where.out is not None:
                check_destination(source, Path(where.out))
            exclusive = where.in_place and not where.dry_run
            descriptor = stack.enter_context(locked(source, exclusive=exclusive))
        elif not where.dry_run and (source.exists() or str(source) == "-"):
            raise read_only(source)
        courier = Delivery(source, where, options, descriptor, Memory(intent, options))
        try:
            yield courier
        except KvauditError as error:
            if not courier.has_resumed:
                raise
            again = "Its evidence may have changed since, so it was run again"
            raise type(error)(f"{_FINISHED} {again}: {error}") from None


class Delivery:
    def __init__(
        self, source: Path, where: Where, options: Options, descriptor: int, memory: Memory
    ) -> None:
        self._source, self._where, self._options = source, where, options
        self._descriptor, self._memory = descriptor, memory
        self._earlier: ScanResult | None = None
        """Of this same command, if the cache is as that left it."""
        self.has_resumed = False

    def taken_up(self) -> ScanResult | None:
        """Finishes this same command if it was interrupted. None if an audit is to follow."""
        if self._descriptor < 0:
            return None
        with resumable(self._source):
            if self._where.in_place and not self._where.dry_run and (run := self._latest_run()):
                with closing(Journal(run)) as journal:
                    if self._memory.has_command(journal.header) and (
                        result := self._take_up(run, journal)
                    ):
                        return result
            standing_of(self._source).require_whole()
        return None

    def deliver(self, target: Target, migration: Migration, result: ScanResult) -> ScanResult:
        if self._descriptor < 0 or not (migration.renaming and migration.destination):
            assert self._where.dry_run
            return result
        standing_of(self._source, target.nested).require_whole()
        return self.carry_out(target.changes(migration.renaming, migration.destination), result)

    def carry_out(self, changes: Changes, result: ScanResult) -> ScanResult:
        where = self._where
        if where.out is not None:
            return self._publish(changes, Path(where.out), result)
        if not where.dry_run:
            return self._apply(changes, result)
        try:
            self._check_in_place(changes)
        except OperationFailed as error:
            if where.in_place:
                raise
            return _noting(result, f"--in-place would fail: {error}.")
        return result

    def _publish(self, changes: Changes, out: Path, result: ScanResult) -> ScanResult:
        with resumable(out, _UNTOUCHED):
            if not check_out(changes, out):
                result = _noting(result, f"Files cannot be linked into {out}, so each is copied.")
        if self._where.dry_run:
            return result
        if interference := publish_changes(changes, out, self._options.only).interference:
            result = _noting(result, _account(interference, "None of them was carried."))
        return replace(result, written=str(out))

    def _check_in_place(self, changes: Changes) -> Footprint:
        with resumable(self._source, _UNTOUCHED):
            return check_in_place(changes)

    def _apply(self, changes: Changes, result: ScanResult) -> ScanResult:
        result = replace(result, written=result.target, in_place=True)
        footprint = self._check_in_place(changes)
        with resumable(self._source):
            if footprint.folders:
                run = prepare(changes, footprint, self._memory.header(result))
                with closing(Journal(run)) as journal:
                    result = _disturbed(result, self._transaction(run, journal).finish())
            else:
                clear_litter(self._source)
                if self._earlier and not (self._earlier.doubts or result.doubts):
                    return self._earlier
                result = _noting(result, "There was nothing to change.")
        return _noting(result, f"{_FINISHED} The counts are of a second audit.", self.has_resumed)

    def _latest_run(self) -> Run | None:
        runs = [run for run in runs_of(self._source) if run.phase is not Phase.DISPLACED]
        return next((run for run in reversed(runs) if not run.phase.is_litter), None)

    def _take_up(self, run: Run, journal: Journal) -> ScanResult | None:
        result = self._memory.report(journal.header, self._source)
        # Other evidence may condemn more entries, unless none is left.
        is_empty = result.actions["invalidate"] == result.entries["total"]
        needs_audit = not (is_empty or self._memory.has_evidence(journal.header))
        transaction = self._transaction(run, journal)
        if run.phase.is_midway:
            interference = transaction.finish()
            self._earlier = result = _disturbed(_noting(result, _FINISHED), interference)
            # After another writer, the operator has to hear of it before anything more is done.
            needs_audit &= not (interference.added or interference.replaced)
            self.has_resumed = needs_audit
        else:
            run.enter(Phase.DONE)
            interference, result = transaction.since_planned(), _noting(result, _DONE_ALREADY)
            self._earlier = None if interference else result
            needs_audit |= bool(interference.added if is_empty else interference)
        if needs_audit:
            return None
        note = "--entries was not written, as no audit was made."
        return _noting(result, note, self._options.entries is not None)

    def _transaction(self, run: Run, journal: Journal) -> Transaction:
        return Transaction(run, journal, self._descriptor, self._options.only)


def _disturbed(result: ScanResult, interference: Interference) -> ScanResult:
    if not (interference.added or interference.replaced):
        return _noting(result, _account(interference, "Stop every writer."), bool(interference))
    advice = "None was rekeyed, and what remains is not audited. Stop every writer, and scan again."
    return replace(result, doubts=(*result.doubts, _account(interference, advice)))


def _account(interference: Interference, consequence: str) -> str:
    return f"Files that something else changed during the run: {interference}. {consequence}"


def _noting(result: ScanResult, note: str, applies: bool = True) -> ScanResult:
    return replace(result, notes=(*result.notes, note)) if applies else result
