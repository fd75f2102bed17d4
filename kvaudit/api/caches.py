"""The operations on a cache."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from kvaudit.api.entry_lines import entry_lines
from kvaudit.api.migration import Migration, prepare, require_evidence
from kvaudit.api.options import AuditOptions, Options, PathLike, paths
from kvaudit.api.summary import summarise
from kvaudit.api.survey import Survey, survey
from kvaudit.core.errors import InputError
from kvaudit.core.result import ScanResult
from kvaudit.migration.output import check_output, write_output
from kvaudit.migration.publish import check_destination, publish_changes
from kvaudit.stores.recognise import open_target


def scan(
    target: PathLike, *, to_scheme: str | None = None, **options: Unpack[AuditOptions]
) -> ScanResult:
    """Audits a cache against its evidence. It reads no page and writes nothing to the cache."""
    settings = Options(to_scheme=to_scheme, **options)
    found, migration = _plan(Path(target), settings, read_pages=False, applies=False)
    _write_entries(found, migration, settings)
    return summarise("scan", found, migration.plan, settings)


def migrate(
    target: PathLike,
    *,
    to_scheme: str,
    out: PathLike | None = None,
    dry_run: bool = False,
    trust_log: bool = False,
    like: PathLike | None = None,
    **options: Unpack[AuditOptions],
) -> ScanResult:
    """Carries a cache's sound entries to their keys under `to_scheme`.

    Raises NotEnoughEvidence, having changed nothing, where a poisoned page could be carried.
    """
    if out is None and not dry_run:
        raise InputError("say where the result goes: --out DIR or --dry-run")
    source, settings = Path(target), Options(to_scheme=to_scheme, like=like, **options)
    if out is not None and source.exists():
        check_destination(source, Path(out))
    found, migration = _plan(source, settings, read_pages=True, applies=not dry_run)
    result = summarise("migrate", found, migration.plan, settings)
    if not dry_run:
        require_evidence(found, migration, result, trust_log=trust_log)
    _write_entries(found, migration, settings)
    if dry_run or out is None:
        return result
    assert migration.renaming
    assert migration.destination
    changes = found.target.changes(migration.renaming, migration.destination)
    published = publish_changes(changes, Path(out))
    notes = [f"Files that changed after the audit, and were not carried: {published.changed:,}."]
    return replace(result, written=str(out), notes=(*result.notes, *notes[: published.changed]))


def _plan(
    path: Path, options: Options, *, read_pages: bool, applies: bool
) -> tuple[Survey, Migration]:
    if options.entries is not None:
        check_output(Path(options.entries), [path, *paths(options.requests)])
    target = open_target(path, only=options.only, read_pages=read_pages)
    found = survey(target, options, name_entries=applies or options.entries is not None)
    return found, prepare(found, options)


def _write_entries(found: Survey, migration: Migration, options: Options) -> None:
    if options.entries is not None:
        entries, action = found.target.entries, migration.plan.action
        lines = entry_lines(entries, found.status, action, migration.renaming)
        write_output(Path(options.entries), lines, private=True)
