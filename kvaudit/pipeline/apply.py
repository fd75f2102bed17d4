"""Writes a plan's changes to a new folder or in place, and undoes or finalises an in-place run."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from kvaudit.core.changes import Changes, Phase
from kvaudit.core.entries import Action
from kvaudit.core.errors import InputError, KvauditError, OperationFailed
from kvaudit.core.findings import RULES, Finding
from kvaudit.core.results import ScanResult
from kvaudit.files.output import check_distinct
from kvaudit.files.walk import walk
from kvaudit.migration.in_place import Transaction
from kvaudit.migration.journal import Header, Journal, Run, clear_litter, runs_of
from kvaudit.migration.other_writers import Interference, locked
from kvaudit.migration.preflight import Footprint, check_in_place, check_out, prepare
from kvaudit.migration.publish import check_destination, publish_changes
from kvaudit.migration.quarantine import PurgeResult, RollbackResult, purge, resumable, rollback
from kvaudit.migration.unfinished import standing_of
from kvaudit.pipeline.options import Options, PathLike
from kvaudit.pipeline.plan import Migration
from kvaudit.pipeline.summarise import STATUS_ORDER
from kvaudit.stores.target import Target, read_only

__all__ = ["PurgeResult", "RollbackResult", "Where", "delivery", "purge", "rollback"]

_FINDINGS_KEPT = 1000
"""The worst ones. The header is one line, and a line has a limit."""
_CONCEALED = "This finding was recorded with --reveal, and is shown only with it."
_IMMATERIAL = {
    *("requests", "events", "prompts", "salt_files"),  # these count by their files' status
    *("entries", "reveal", "pictures", "jobs", "executor", "scheduler", "device"),
}
_ADDED_LATER = ("engine", "new_adapter_paths")
"""These count only when set, so that the digests in older journals still match."""


class Memory:
    """`intent` is all that decides what the command does, beside its options."""

    def __init__(self, intent: object, options: Options) -> None:
        self._reveals = options.reveal
        moved = [sorted(options.new_adapter_paths.items())] if options.new_adapter_paths else []
        self._command = _digest(intent, options.to_scheme, options.only, str(options.like), *moved)
        names = (field.name for field in dataclasses.fields(options))
        values = ((name, getattr(options, name)) for name in names if name not in _IMMATERIAL)
        settings = [value for name, value in values if value or name not in _ADDED_LATER]
        files = [*options.inputs, *([Path(options.like)] if options.like else [])]
        self._evidence = _digest(settings, *map(_version_of, files + options.weights))

    def header(self, result: ScanResult) -> Header:
        kept = replace(result, findings=result.findings[:_FINDINGS_KEPT], pictures=None)
        report = msgspec.to_builtins(kept)
        return Header(self._command, self._evidence, report, self._reveals)

    def has_command(self, header: Header) -> bool:
        return header.command == self._command

    def has_evidence(self, header: Header) -> bool:
        return header.evidence == self._evidence

    def report(self, header: Header, root: Path) -> ScanResult:
        try:
            result = msgspec.convert(header.report, ScanResult)
        except msgspec.ValidationError:
            result = None
        if result is None or not _is_complete(result):
            raise InputError(f"{root}: its journal holds no valid report")
        if header.reveals and not self._reveals:
            findings = tuple(Finding(f.rule, f.scheme, _CONCEALED) for f in result.findings)
            result = replace(result, findings=findings, notes=())
        return replace(result, target=str(root), written=str(root))


def _is_complete(result: ScanResult) -> bool:
    return (
        result.entries.keys() == {"total", *STATUS_ORDER}
        and result.actions.keys() == {action.name.lower() for action in Action}
        and all(finding.rule in RULES for finding in result.findings)
    )


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _version_of(path: Path) -> object:
    """A pipe cannot show that it is as it was, so it never is."""
    if str(path) != "-" and os.path.isdir(path):
        return [(file.name, _version_of_file(path / file.name)) for file in walk(path)]
    return _version_of_file(path)


def _version_of_file(path: Path) -> object:
    if str(path) == "-" or not os.path.isfile(path):
        return os.urandom(16)
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
