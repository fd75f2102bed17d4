"""Chooses where the result of `migrate` or `invalidate` goes, and writes it there."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvaudit.core.changes import Changes
from kvaudit.core.errors import InputError
from kvaudit.core.results import ScanResult
from kvaudit.core.urls import is_url
from kvaudit.engines.catalog import remote_layouts
from kvaudit.files.output import check_distinct
from kvaudit.migration.appliers import Applier, DryRun, InPlace, NewFolder
from kvaudit.migration.journal_header import RunFingerprint, RunSettings
from kvaudit.migration.other_writers import locked
from kvaudit.migration.publish import check_destination
from kvaudit.migration.remote import commands as remote
from kvaudit.migration.remote.journal import open_server
from kvaudit.pipeline.options import WriteOptions, paths
from kvaudit.stores.names import KnownLayouts
from kvaudit.stores.target import read_only

EVIDENCE_OPTIONS = ("requests", "events", "prompts", "salt_files")
"""A journal's digest depends on this order, so do not change it."""


@contextmanager
def open_applier(options: WriteOptions, intent: object) -> Iterator[Applier]:
    """Locks the cache. A destination that cannot work is refused here, before the long audit.

    `intent` identifies the command in its journal: see `RunFingerprint`.
    """
    if options.out is None and not (options.in_place or options.dry_run):
        raise InputError("choose where the result goes: pass --out DIR, --in-place or --dry-run")
    if options.out is not None and options.in_place:
        raise InputError("pass either --out or --in-place, not both")
    check_distinct({"--entries": options.entries, "--out": options.out})
    target = Path(options.target)
    if is_url(options.target):
        with _open_server_applier(str(options.target), options, intent) as applier:
            yield applier
    elif target.is_dir():
        with _open_folder_applier(target, options, intent) as applier:
            yield applier
    elif options.dry_run:
        yield DryRun(None)
    elif target.exists() or str(target) == "-":
        raise read_only(target)
    else:
        raise InputError(f"{target}: no such file or folder")


def apply_changes(
    applier: Applier, changes: Changes | None, result: ScanResult, nested: Iterable[str] = ()
) -> ScanResult:
    """Writes the changes. They are None in a dry run on a read-only or unexplained target.

    `nested` lists the target's folders that have in-place runs of their own.
    """
    if changes is None:
        assert isinstance(applier, DryRun)
        return result
    applier.refuse_unfinished(nested)
    return applier.apply(changes, result)


@contextmanager
def _open_folder_applier(root: Path, options: WriteOptions, intent: object) -> Iterator[Applier]:
    if options.out is not None:
        check_destination(root, Path(options.out))
    with locked(root, exclusive=options.in_place and not options.dry_run) as descriptor:
        if options.out is not None:
            new_folder = NewFolder(root, Path(options.out), options.only)
            yield DryRun(new_folder) if options.dry_run else new_folder
            return
        in_place = InPlace(
            root=root, label=str(root), descriptor=descriptor, **_run(options, intent)
        )
        with in_place.explaining_second_audit():
            yield DryRun(in_place, must_pass=options.in_place) if options.dry_run else in_place


@contextmanager
def _open_server_applier(url: str, options: WriteOptions, intent: object) -> Iterator[Applier]:
    if options.out is not None:
        raise InputError("--out needs a folder as the TARGET. For a URL, pass --in-place")
    server, folder = open_server(url, options.journal, options.rate)
    with remote.lock_store(folder, url, exclusive=not options.dry_run):
        is_entry = KnownLayouts(remote_layouts()).fits
        in_place = remote.InServer(
            root=folder, label=url, server=server, is_entry=is_entry, **_run(options, intent)
        )
        with in_place.explaining_second_audit():
            yield DryRun(in_place) if options.dry_run else in_place


def _run(options: WriteOptions, intent: object) -> dict[str, Any]:
    """The arguments that every `Journalled` applier takes."""
    return {
        "fingerprint": fingerprint(options, intent),
        "only": options.only,
        "reveal": options.reveal,
        "wants_entries": options.entries is not None,
        "journal": options.journal and str(options.journal),
    }


def fingerprint(options: WriteOptions, intent: object) -> RunFingerprint:
    """Identifies the run in its journal. An option that the command lacks has its default."""
    given = vars(options)
    names = (field.name for field in dataclasses.fields(RunSettings))
    settings = RunSettings(**{name: given[name] for name in names if name in given})
    return RunFingerprint(intent, settings, paths(*map(given.get, EVIDENCE_OPTIONS)))
