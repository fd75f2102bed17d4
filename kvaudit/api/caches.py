"""The operations on a cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from kvaudit.api.delivery import Delivery
from kvaudit.api.entry_lines import entry_lines
from kvaudit.api.invalidation import select
from kvaudit.api.migration import Migration, prepare, require_evidence
from kvaudit.api.options import AuditOptions, Options, PathLike, paths
from kvaudit.api.summary import summarise
from kvaudit.api.survey import Survey, survey
from kvaudit.core.errors import InputError
from kvaudit.core.result import ScanResult
from kvaudit.core.selection import ByAdapter, Selector
from kvaudit.evidence.salts import read_salts
from kvaudit.migration.output import check_output, write_output
from kvaudit.migration.plan import plan_removal
from kvaudit.stores.target import UNMOVED, Renaming


def scan(
    target: PathLike, *, to_scheme: str | None = None, **options: Unpack[AuditOptions]
) -> ScanResult:
    """Audits a cache against its evidence. It reads no page and writes nothing to the cache."""
    settings = Options(to_scheme=to_scheme, **options)
    found = _survey(Path(target), settings, read_pages=False, renames=False)
    migration = prepare(found, settings)
    _write_entries(found, migration, settings)
    return summarise("scan", found, migration, settings)


def migrate(
    target: PathLike,
    *,
    to_scheme: str,
    out: PathLike | None = None,
    dry_run: bool = False,
    trust_log: bool = False,
    like: PathLike | None = None,
    same_layout: bool = False,
    **options: Unpack[AuditOptions],
) -> ScanResult:
    """Carries a cache's sound entries to their keys under `to_scheme`.

    Raises NotEnoughEvidence, having changed nothing, where a poisoned page could be carried.
    """
    settings = Options(to_scheme=to_scheme, like=like, same_layout=same_layout, **options)
    delivery = Delivery(Path(target), out, dry_run)
    found = _survey(Path(target), settings, read_pages=True, renames=not dry_run)
    migration = prepare(found, settings)
    result = summarise("migrate", found, migration, settings)
    if not dry_run:
        require_evidence(found, migration, result, trust_log=trust_log)
    _write_entries(found, migration, settings)
    return delivery.deliver(found.target, migration, result)


def invalidate(
    target: PathLike,
    *,
    adapters: str | Sequence[str] = (),
    salt_files: PathLike | Sequence[PathLike] = (),
    prompts: PathLike | Sequence[PathLike] = (),
    unknown: bool = False,
    out: PathLike | None = None,
    dry_run: bool = False,
    to_scheme: str | None = None,
    **options: Unpack[AuditOptions],
) -> ScanResult:
    """Removes all that any selector names, with what shares its keys or descends from it.

    The result has doubts if some of that may remain.
    """
    settings = Options(to_scheme=to_scheme, prompts=prompts, salt_files=salt_files, **options)
    selectors: list[Selector] = [
        *map(ByAdapter, [adapters] if isinstance(adapters, str) else adapters),
        *(tenant for file in paths(salt_files) for tenant in read_salts(file)),
    ]
    if not (selectors or paths(prompts) or unknown):
        raise InputError("say what to remove: --adapter, --salt-file, --prompts or --unknown")
    delivery = Delivery(Path(target), out, dry_run)
    found = _survey(Path(target), settings, read_pages=False, renames=False)
    removal = select(found, selectors, unknown=unknown)
    renaming = Renaming.keeping(found.target.entries, ~removal.removed)
    migration = Migration(plan_removal(removal.removed), UNMOVED, renaming)
    result = summarise("invalidate", found, migration, settings)
    result = replace(
        result,
        doubts=(*found.doubts, *removal.doubts),
        notes=(*result.notes, *removal.notes),
        unattributed=removal.unattributed,
    )
    _write_entries(found, migration, settings)
    return delivery.deliver(found.target, migration, result)


def _survey(path: Path, options: Options, *, read_pages: bool, renames: bool) -> Survey:
    if options.entries is not None:
        check_output(Path(options.entries), [path, *options.inputs])
    name_entries = renames or options.entries is not None
    return survey(path, options, read_pages=read_pages, name_entries=name_entries)


def _write_entries(found: Survey, migration: Migration, options: Options) -> None:
    if options.entries is not None:
        entries, action = found.target.entries, migration.plan.action
        lines = entry_lines(entries, found.status, action, migration.renaming)
        write_output(Path(options.entries), lines, private=True)
