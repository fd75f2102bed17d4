"""Where the result of `migrate` or `invalidate` goes: to a new folder, in place, or nowhere."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from kvaudit.api.migration import Migration
from kvaudit.api.options import Options, PathLike
from kvaudit.api.quarantine import HALFWAY, resumable
from kvaudit.core.changes import Changes
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.result import ScanResult
from kvaudit.migration.in_place import Transaction
from kvaudit.migration.interference import Interference
from kvaudit.migration.journal import Header, Journal
from kvaudit.migration.lock import locked
from kvaudit.migration.preflight import check_in_place, check_out
from kvaudit.migration.preparation import prepare
from kvaudit.migration.publish import check_destination, publish_changes
from kvaudit.migration.runs import Phase, Run, clear_litter, runs_of
from kvaudit.stores.target import Target, read_only
from kvaudit.stores.walk import walk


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
    with ExitStack() as stack:
        descriptor = -1
        if source.is_dir():
            if where.out is not None:
                check_destination(source, Path(where.out))
            exclusive = where.in_place and not where.dry_run
            descriptor = stack.enter_context(locked(source, exclusive=exclusive))
        elif not where.dry_run and (source.exists() or str(source) == "-"):
            raise read_only(source)
        yield Delivery(source, where, options, descriptor, intent)


class Delivery:
    def __init__(
        self, source: Path, where: Where, options: Options, descriptor: int, intent: object
    ) -> None:
        self._source, self._where, self._descriptor = source, where, descriptor
        self._reveals = options.reveal
        self._command = _digest(intent, options.to_scheme, options.only, str(options.like))
        self._evidence = _digest(options.from_scheme, *map(_version_of, options.inputs))

    def taken_up(self) -> ScanResult | None:
        """The result of this same command, if it was interrupted or has nothing more to do."""
        if self._where.dry_run or self._descriptor < 0:
            return None
        with resumable(self._source):
            run = next((r for r in runs_of(self._source)[::-1] if not r.phase.is_litter), None)
            if run is None or not (run.phase.is_midway or self._where.in_place):
                return None
            with closing(Journal(run)) as journal:
                return self._take_up(run, journal)

    def deliver(self, target: Target, migration: Migration, result: ScanResult) -> ScanResult:
        where = self._where
        if self._descriptor < 0 or not (migration.renaming and migration.destination):
            assert where.dry_run
            return result
        changes = target.changes(migration.renaming, migration.destination)
        if where.out is not None:
            return self._publish(changes, Path(where.out), result)
        if not where.dry_run:
            return self._apply(changes, result)
        try:
            check_in_place(changes)
        except OperationFailed as error:
            if where.in_place:
                raise
            return _noting(result, f"--in-place would fail: {error}.")
        return result

    def _publish(self, changes: Changes, out: Path, result: ScanResult) -> ScanResult:
        if not check_out(changes, out):
            result = _noting(result, f"Files cannot be linked into {out}, so each is copied.")
        if self._where.dry_run:
            return result
        if changed := publish_changes(changes, out).changed:
            note = f"Files that changed after the audit, and were not carried: {changed:,}."
            result = _noting(result, note)
        return replace(result, written=str(out))

    def _apply(self, changes: Changes, result: ScanResult) -> ScanResult:
        result = replace(result, written=result.target, in_place=True)
        footprint = check_in_place(changes)
        with resumable(self._source):
            if not footprint.folders:
                clear_litter(self._source)
                return _noting(result, "There was nothing to change.")
            # A later command, which may not reveal secrets, shows this report.
            kept = replace(result, findings=(), notes=()) if self._reveals else result
            header = Header(self._command, self._evidence, msgspec.to_builtins(kept))
            run = prepare(changes, footprint, header)
            with closing(Journal(run)) as journal:
                return _disturbed(result, Transaction(run, journal, self._descriptor).finish())

    def _take_up(self, run: Run, journal: Journal) -> ScanResult | None:
        header, transaction = journal.header, Transaction(run, journal, self._descriptor)
        is_same = self._where.in_place and header.command == self._command
        if run.phase.is_midway:
            if not is_same:
                raise InputError(HALFWAY.format(self._source).removesuffix("."))
            result = _noting(self._recorded(header.report), "This finished an interrupted run.")
            return _disturbed(result, transaction.finish())
        is_same &= run.phase is Phase.DONE and header.evidence == self._evidence
        if not is_same or transaction.since_planned():
            return None
        run.enter(Phase.DONE)
        return _noting(self._recorded(header.report), "It was done already, so nothing changed.")

    def _recorded(self, report: dict[str, Any]) -> ScanResult:
        try:
            result = msgspec.convert(report, ScanResult)
        except msgspec.ValidationError:
            raise InputError(f"{self._source}: its journal holds no valid report") from None
        return replace(result, target=str(self._source), written=str(self._source))


def _disturbed(result: ScanResult, interference: Interference) -> ScanResult:
    if not interference:
        return result
    return _noting(
        result,
        f"Files that something else changed during the run: {interference}. None of them was "
        "rekeyed, and any that remain are not audited. Stop every writer, and scan again.",
    )


def _noting(result: ScanResult, note: str) -> ScanResult:
    return replace(result, notes=(*result.notes, note))


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _version_of(path: Path) -> object:
    """A pipe cannot show that it is as it was, so it never is."""
    if path.is_dir():
        return list(walk(path))
    if not path.is_file():
        return os.urandom(16)
    status = path.stat()
    return status.st_size, status.st_mtime_ns
