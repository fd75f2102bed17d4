"""The ways to apply a plan's changes: a dry run, a new folder, or the cache itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from kvaudit.core.changes import Amount, Changes, Phase
from kvaudit.core.errors import KvauditError, OperationFailed
from kvaudit.core.findings import Notice
from kvaudit.core.results import ScanResult
from kvaudit.files.errors import reporting_disk_errors
from kvaudit.migration.in_place import NO_DATA_LOST, Transaction, prepare_run
from kvaudit.migration.journal import Header, Journal, Run, delete_obsolete_runs, runs_of
from kvaudit.migration.journal_header import RunFingerprint, recorded_result
from kvaudit.migration.other_writers import Interference
from kvaudit.migration.preflight import Footprint, check_in_place, check_out
from kvaudit.migration.publish import publish_changes
from kvaudit.migration.unfinished import refuse_if_half_migrated

_NOTHING_CHANGED = "Nothing was changed"
_RESUMED = Notice("resumed", "This finished an interrupted run.")
_AUDITED_AGAIN = Notice(
    "resumed", f"{_RESUMED.text} The counts come from a new audit, made afterwards."
)
_ALREADY_DONE = Notice("already-done", "An earlier run already did this, so nothing changed.")
_NOTHING_TO_CHANGE = Notice("nothing-to-change", "There was nothing to change.")
_NO_ENTRIES_FILE = Notice(
    "no-entries-file", "--entries was not written, because this run did not audit the cache."
)


class Removal(NamedTuple):
    """What one command took out of a cache."""

    amount: Amount
    kept_in: Literal["quarantine", "source", "links", "versions"] | None
    """Where the pages still are."""
    earlier: Amount = Amount()
    """What the same command had removed, if it had already finished once."""


class Applier(Protocol):
    """Writes changes to one kind of store. Its callers know nothing of files or renames."""

    def resume(self) -> ScanResult | None:
        """Finishes an earlier run of the same command, and refuses any other unfinished run.

        None means that an audit must follow.
        """

    def refuse_unfinished(self, nested: Iterable[str] = ()) -> None:
        """Raises if a run left the store, or one of the `nested` stores in it, half-migrated."""

    def preflight(self, changes: Changes) -> tuple[Notice, ...]:
        """Raises if `apply` would fail. Leaves the store as it is."""

    def apply(self, changes: Changes, result: ScanResult) -> ScanResult:
        """Makes the checks of `preflight`, then the changes. Adds the outcome to `result`."""

    def removal(self) -> Removal:
        """What `resume` and `apply` have removed."""


@dataclass(frozen=True)
class DryRun:
    """Checks what another applier would do."""

    applier: Applier | None
    """None for a read-only target, such as a listing."""
    must_pass: bool = True
    """False if the user named no destination. A failed check of `--in-place` is then a note."""

    def resume(self) -> None:
        self.refuse_unfinished()

    def refuse_unfinished(self, nested: Iterable[str] = ()) -> None:
        if self.applier:
            self.applier.refuse_unfinished(nested)

    def preflight(self, changes: Changes) -> tuple[Notice, ...]:
        try:
            return self.applier.preflight(changes) if self.applier else ()
        except OperationFailed as error:
            if self.must_pass:
                raise
            return (Notice("in-place-would-fail", f"--in-place would fail: {error}."),)

    def apply(self, changes: Changes, result: ScanResult) -> ScanResult:
        return _with_notices(result, *self.preflight(changes))

    def removal(self) -> Removal:
        return Removal(Amount(), "source")


@dataclass
class NewFolder:
    """Writes the result to `out`, and leaves `root` as it is."""

    root: Path
    out: Path
    only: str | None = None
    left_out: Amount = field(default_factory=Amount)

    def resume(self) -> None:
        """`out` appears whole or not at all, so an interrupted run just starts again."""
        self.refuse_unfinished()

    def refuse_unfinished(self, nested: Iterable[str] = ()) -> None:
        refuse_if_half_migrated(self.root, nested)

    def preflight(self, changes: Changes) -> tuple[Notice, ...]:
        with reporting_disk_errors(self.out, _NOTHING_CHANGED):
            if check_out(changes, self.out):
                return ()
        return (Notice("copying", f"Files cannot be linked into {self.out}, so each is copied."),)

    def apply(self, changes: Changes, result: ScanResult) -> ScanResult:
        result = _with_notices(result, *self.preflight(changes))
        if interference := publish_changes(changes, self.out, self.only).interference:
            result = _with_notices(
                result,
                _other_writer(interference, "These changes were not copied to the new folder."),
            )
        self.left_out = changes.dropped
        return replace(result, written=str(self.out))

    def removal(self) -> Removal:
        return Removal(self.left_out, "source")


class _EarlierRun(NamedTuple):
    """A run of the same command, which is finished by now."""

    run: Run
    result: ScanResult
    needs_audit: bool
    """Whether the evidence or the cache has changed since, so that more entries may have to go."""
    was_interrupted: bool


class Steps(Protocol):
    """A run whose journal is open."""

    header: Header

    def finish(self) -> Interference: ...

    def find_interference(self) -> Interference: ...


@dataclass(kw_only=True)
class Journalled(ABC):
    """Changes the cache itself, under a journal, so that the run can be resumed or rolled back."""

    root: Path
    """The folder that holds the runs. The caller has locked it."""
    label: str
    fingerprint: RunFingerprint
    only: str | None = None
    reveal: bool = False
    wants_entries: bool = False
    journal: str | None = None
    """The `--journal` that a rollback will need."""
    earlier: _EarlierRun | None = None
    """What `resume` found."""
    own: Run | None = None
    """The run that `apply` made."""

    @abstractmethod
    def refuse_unfinished(self, nested: Iterable[str] = ()) -> None: ...

    @abstractmethod
    def preflight(self, changes: Changes) -> tuple[Notice, ...]: ...

    @abstractmethod
    def _prepare(self, changes: Changes, header: Callable[[], Header]) -> Run | None:
        """Makes the checks of `preflight`, and writes the journal. None if nothing changes."""

    @abstractmethod
    def _open(self, run: Run) -> AbstractContextManager[Steps]: ...

    @abstractmethod
    def _quarantined(self, run: Run) -> Amount: ...

    def resume(self) -> ScanResult | None:
        with reporting_disk_errors(self.root, NO_DATA_LOST):
            self.earlier = earlier = self._finish_earlier_run()
        if earlier is None or earlier.needs_audit:
            self.refuse_unfinished()
            return None
        return _with_notices(earlier.result, *([_NO_ENTRIES_FILE] if self.wants_entries else []))

    def apply(self, changes: Changes, result: ScanResult) -> ScanResult:
        result = replace(result, written=result.target, in_place=True, journal=self.journal)
        earlier = self.earlier
        header = partial(self.fingerprint.header, result, reveal=self.reveal)
        with reporting_disk_errors(self.root, NO_DATA_LOST):
            self.own = self._prepare(changes, header)
            if self.own:
                with self._open(self.own) as steps:
                    notices = _in_place_notices(steps.finish())
            else:
                delete_obsolete_runs(self.root)
                if earlier and not (earlier.result.doubts or result.doubts):
                    return earlier.result  # the second audit confirms it
                notices = [_NOTHING_TO_CHANGE]
        if earlier and earlier.was_interrupted:
            notices.append(_AUDITED_AGAIN)
        return _with_notices(result, *notices)

    def removal(self) -> Removal:
        """Counts what is in the quarantine, since an engine may have evicted a file before that."""
        with reporting_disk_errors(self.root, NO_DATA_LOST):
            own, earlier = (
                self._quarantined(replace(run, phase=Phase.DONE)) if run else Amount()
                for run in (self.own, self.earlier and self.earlier.run)
            )
        if self.earlier and self.earlier.was_interrupted:
            return Removal(own + earlier, "quarantine")
        return Removal(own, "quarantine", earlier)

    @contextmanager
    def explaining_second_audit(self) -> Iterator[None]:
        """An error after `resume` must not hide that the interrupted run was finished."""
        try:
            yield
        except KvauditError as error:
            if not (self.earlier and self.earlier.was_interrupted):
                raise
            again = (
                "The evidence may have changed since that run, so the command ran again, and failed"
            )
            raise type(error)(f"{_RESUMED.text} {again}: {error}") from None

    def _finish_earlier_run(self) -> _EarlierRun | None:
        runs = [run for run in runs_of(self.root) if run.phase.is_midway or run.phase is Phase.DONE]
        if not runs:
            return None
        run = runs[-1]
        with self._open(run) as steps:
            if not self.fingerprint.same_command(steps.header):
                return None
            result = recorded_result(steps.header, self.label, reveal=self.reveal)
            result = replace(result, journal=self.journal)
            # Other evidence may show more entries to be unsafe, unless none is left.
            is_empty = result.actions["invalidate"] == result.entries["total"]
            needs_audit = not (is_empty or self.fingerprint.same_inputs(steps.header))
            if run.phase.is_midway:
                interference = steps.finish()
                result = _with_notices(result, _RESUMED, *_in_place_notices(interference))
                # The operator must be told of another writer before anything more is changed.
                needs_audit &= not interference.wrote_files
                return _EarlierRun(run, result, needs_audit, was_interrupted=True)
            run.enter(Phase.DONE)  # in case that run was killed before its last sync
            interference = steps.find_interference()
        if interference.added if is_empty else interference:
            return None  # the cache has been used since, so that result no longer describes it
        result = _with_notices(result, _ALREADY_DONE)
        return _EarlierRun(run, result, needs_audit, was_interrupted=False)


@dataclass(kw_only=True)
class InPlace(Journalled):
    """Changes the folder `root`."""

    descriptor: int

    def refuse_unfinished(self, nested: Iterable[str] = ()) -> None:
        refuse_if_half_migrated(self.root, nested)

    def preflight(self, changes: Changes) -> tuple[Notice, ...]:
        self._footprint(changes)
        return ()

    def _prepare(self, changes: Changes, header: Callable[[], Header]) -> Run | None:
        footprint = self._footprint(changes)
        return prepare_run(changes, footprint, header()) if footprint.folders else None

    @contextmanager
    def _open(self, run: Run) -> Iterator[Transaction]:
        with closing(Journal(run)) as journal:
            yield Transaction(run, journal, self.descriptor, self.only)

    def _quarantined(self, run: Run) -> Amount:
        with closing(Journal(run)) as journal:
            return journal.quarantined(run)

    def _footprint(self, changes: Changes) -> Footprint:
        with reporting_disk_errors(self.root, _NOTHING_CHANGED):
            return check_in_place(changes)


def _in_place_notices(interference: Interference) -> list[Notice]:
    if not interference.wrote_files:
        return [_other_writer(interference, "Stop every writer.")] if interference else []
    advice = "These files were not rekeyed or audited. Stop every writer, and scan again."
    return [_other_writer(interference, advice, is_doubt=True)]


def _other_writer(interference: Interference, advice: str, *, is_doubt: bool = False) -> Notice:
    text = f"Files that another process changed during the run: {interference}. {advice}"
    return Notice("other-writer", text, is_doubt)


def _with_notices(result: ScanResult, *notices: Notice) -> ScanResult:
    return replace(
        result,
        doubts=(*result.doubts, *(notice.text for notice in notices if notice.is_doubt)),
        notes=(*result.notes, *(notice.text for notice in notices if not notice.is_doubt)),
    )
