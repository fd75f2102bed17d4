"""Prepares an in-place run: its new files and its journal, written beside the untouched cache."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, starmap

from msgspec.structs import replace

from kvaudit.core.changes import CONTROL, Changes, file_stamp
from kvaudit.core.phases import Phase
from kvaudit.files import disk
from kvaudit.migration.journal import Header, Item, encode, origin_of
from kvaudit.migration.preflight import Footprint
from kvaudit.migration.runs import JOURNAL, ORIGIN, Run, clear_litter, runs_of


def prepare(changes: Changes, footprint: Footprint, header: Header) -> Run:
    root = changes.root
    clear_litter(root)
    run = Run(root, max((run.number for run in runs_of(root)), default=0) + 1, Phase.PREPARING)
    try:
        with suppress(FileExistsError):
            disk.mkdir(os.path.join(root, CONTROL))
        disk.mkdir(run.path)
        for shelf in run.shelves(footprint.files):
            disk.mkdir(os.path.join(root, shelf))
        moves = starmap(Item, changes.tracked_moves("Writing the journal"))
        items = chain(list(_write_new_files(changes, run)), moves)
        _write(os.path.join(run.path, ORIGIN), [])
        keystone = changes.new_files[-1].name if changes.indivisible else None
        header = replace(header, origin=origin_of(run), keystone=keystone)
        _write(os.path.join(run.path, JOURNAL), encode(header, footprint.folders, items))
    except BaseException:
        with suppress(OSError):  # The next run clears what this one cannot.
            clear_litter(root)
        raise
    return run


def _write_new_files(changes: Changes, run: Run) -> Iterator[Item]:
    for number, file in enumerate(changes.tracked_new_files()):
        path = os.path.join(run.root, run.held(number))
        _write(path, file.chunks())
        if file.like is not None:
            disk.take_access(path, os.stat(os.path.join(run.root, file.like)))
        yield Item(None, file.name, file_stamp(os.lstat(path)))


def _write(path: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Synced by itself, since not every kernel's `syncfs` reports a failed write."""
    disk.write(path, chunks)
    disk.sync(path)
