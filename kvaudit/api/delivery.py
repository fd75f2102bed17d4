"""Where the result of `migrate` or `invalidate` goes."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from kvaudit.api.migration import Migration
from kvaudit.api.options import PathLike
from kvaudit.core.errors import InputError
from kvaudit.core.result import ScanResult
from kvaudit.migration.publish import check_destination, publish_changes
from kvaudit.stores.target import Target, read_only


class Delivery:
    def __init__(self, source: Path, out: PathLike | None, dry_run: bool) -> None:
        """Refuses, before any long work, what could not be delivered."""
        if out is None and not dry_run:
            raise InputError("say where the result goes: --out DIR or --dry-run")
        if not dry_run and source.exists() and not source.is_dir():
            raise read_only(source)
        if out is not None and source.exists():
            check_destination(source, Path(out))
        self._out = None if dry_run else out

    def deliver(self, target: Target, migration: Migration, result: ScanResult) -> ScanResult:
        if self._out is None:
            return result
        assert migration.renaming
        assert migration.destination
        changes = target.changes(migration.renaming, migration.destination)
        changed = publish_changes(changes, Path(self._out)).changed
        notes = [f"Files that changed after the audit, and were not carried: {changed:,}."]
        return replace(result, written=str(self._out), notes=(*result.notes, *notes[:changed]))
