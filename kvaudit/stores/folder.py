"""An engine's store folder."""

from __future__ import annotations

import os
import stat
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.changes import Changes, Move, NewFile, file_stamp
from kvaudit.core.columns import Mask, Table
from kvaudit.core.entries import Entries
from kvaudit.core.errors import OperationFailed
from kvaudit.stores.layout import Layout, Site, Sorter
from kvaudit.stores.target import Destination, Renaming, Target, Upgrade


class File(NamedTuple):
    name: str
    size: int
    """-1 for anything but a regular file."""
    stamp: int
    links_to_folder: bool


def walk(root: Path) -> Iterator[File]:
    """Everything under `root` that is not a folder, in a fixed order. Links are not followed."""
    pending = [""]
    while pending:
        folder = pending.pop()
        try:
            with os.scandir(os.path.join(root, folder)) as listing:
                items = sorted(listing, key=lambda item: item.name)
            pending += (f"{folder}{item.name}/" for item in items[::-1] if _is_folder(item))
            yield from filter(None, (_file(folder, item) for item in items))
        except FileNotFoundError:
            continue  # evicted while we were listing
        except OSError as error:
            raise OperationFailed(f"cannot list all of {root}: {error.strerror}") from None


def _is_folder(item: os.DirEntry[str]) -> bool:
    return item.is_dir(follow_symlinks=False)


def _file(folder: str, item: os.DirEntry[str]) -> File | None:
    if _is_folder(item):
        return None
    try:
        status = item.stat(follow_symlinks=False)
    except FileNotFoundError:
        return None
    stamp = file_stamp(status.st_ino, status.st_size, status.st_mtime_ns)
    if stat.S_ISREG(status.st_mode):
        return File(folder + item.name, status.st_size, stamp, False)
    return File(folder + item.name, -1, stamp, os.path.isdir(item.path))


@dataclass(repr=False, eq=False, kw_only=True)
class Folder(Target):
    layout: Layout
    stamps: NDArray[np.int64]
    others: list[str] = field(default_factory=list)
    """The names that are not entries, or that `--only` leaves out."""

    def destination(self, upgrade: Upgrade) -> Destination:
        return self.layout.destination(Site(self.entries.forms, self.path), upgrade)

    def changes(self, renaming: Renaming, destination: Destination) -> Changes:
        def moves() -> Iterator[Move]:
            yield from (Move(name, name) for name in self.others)
            for entry, new_name in enumerate(renaming.names()):
                yield Move(self.entries.name(entry), new_name, int(self.stamps[entry]))

        like = next(filter(self.layout.is_metadata, self.others), None)
        new_files = [
            NewFile(name, partial(list, (text,)), like)
            for name, text in destination.files.items()
            if name not in self.others
        ]
        return Changes(self.path, moves, new_files)


def read_folder(root: Path, layout: Layout, files: Iterable[File], only: str | None) -> Folder:
    sorter = Sorter(layout, only)
    sizes, stamps, others, linked_folders = array("q"), array("q"), [], 0
    for file in files:
        if sorter.add(file.name):
            sizes.append(file.size)
            stamps.append(file.stamp)
        else:
            others.append(file.name)
            linked_folders += file.links_to_folder
    entries = sorter.entries()
    entries.damaged[:] = _wrong_size(layout, entries, np.asarray(sizes, np.int64))
    site = Site(entries.forms, root)
    doubts = [
        f"Symbolic links to folders are not followed, and may hide entries: {linked_folders:,}. "
        "Give each real folder as the target."
    ]
    return Folder(
        path=root,
        kind="store",
        entries=entries,
        engines=layout.engines,
        short_keys=layout.has_short_keys(site),
        block_size=layout.block_size(site),
        notes=[*sorter.notes(), *layout.notes(site)],
        doubts=doubts if linked_folders else [],
        layout=layout,
        stamps=np.asarray(stamps, np.int64),
        others=others,
    )


def _wrong_size(layout: Layout, entries: Entries, sizes: NDArray[np.int64]) -> Mask:
    """No file states its size, so it is the commonest of its class, or the larger of equals."""
    classes: Table[object] = Table()
    size_class = classes.ids(map(layout.size_class, entries.forms))[entries.form]
    wrong = sizes <= 0
    for number, each in enumerate(classes.values):
        rows = np.flatnonzero((size_class == number) & ~wrong)
        if each is not None and len(rows):
            values, counts = np.unique(sizes[rows], return_counts=True)
            wrong[rows] = sizes[rows] != values[counts == counts.max()][-1]
    return wrong
