"""Begins an in-place run: new files and journal are durable before the cache is touched."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from msgspec.structs import replace

from kvaudit.core.changes import CONTROL, Changes, file_stamp
from kvaudit.core.errors import OperationFailed
from kvaudit.migration import disk
from kvaudit.migration.journal import Header, Item, encode
from kvaudit.migration.preflight import Footprint
from kvaudit.migration.runs import HELD_PER_FOLDER, JOURNAL, Phase, Run, clear_litter, runs_of


def prepare(changes: Changes, footprint: Footprint, header: Header) -> Run:
    root = changes.root
    clear_litter(root)
    run = Run(root, max((run.number for run in runs_of(root)), default=0) + 1, Phase.PREPARING)
    try:
        with suppress(FileExistsError):
            disk.mkdir(os.path.join(root, CONTROL))
        disk.mkdir(run.path)
        for first in range(0, footprint.files, HELD_PER_FOLDER):
            disk.mkdir(os.path.join(root, run.shelf(first)))
        created = list(_write_new_files(changes, run))
        header = replace(header, inode=os.lstat(run.path).st_ino, indivisible=changes.indivisible)
        items = chain(created, _existing_files(changes))
        disk.write(os.path.join(run.path, JOURNAL), encode(header, footprint.folders, items))
        disk.sync_tree(run.path)
        disk.sync(os.path.join(root, CONTROL))
        disk.sync(str(root))
    except BaseException:
        with suppress(OSError):  # The next run clears what this one cannot.
            clear_litter(root)
        raise
    return run.enter(Phase.WITHDRAWING)


def _write_new_files(changes: Changes, run: Run) -> Iterator[Item]:
    for number, file in enumerate(changes.new_files):
        path = os.path.join(run.root, run.held(number))
        disk.write(path, file.chunks())
        if file.like is not None:
            disk.take_access(path, os.stat(os.path.join(run.root, file.like)))
        yield Item(None, file.name, file_stamp(os.lstat(path)))


def _existing_files(changes: Changes) -> Iterator[Item]:
    for name, new_name, stamp in changes.moves():
        if changes.indivisible:
            path = os.path.join(changes.root, name)
            if not os.path.lexists(path) or file_stamp(os.lstat(path)) != stamp:
                raise OperationFailed(
                    f"{changes.root}: changed while in use; stop what writes to it"
                )
        yield Item(name, new_name, stamp)
