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
from kvaudit.core.errors import OperationFailed
from kvaudit.stores.named import Named, Sorter
from kvaudit.stores.target import Destination, Renaming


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
class Folder(Named):
    stamps: NDArray[np.int64]
    others: list[str] = field(default_factory=list)
    """The names that are not entries, or that `--only` leaves out."""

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


def read_folder(root: Path, sorter: Sorter, files: Iterable[File]) -> Folder:
    sizes, stamps, others, linked_folders = array("q"), array("q"), [], 0
    for file in files:
        if sorter.add(file.name):
            others.append(file.name)
            linked_folders += file.links_to_folder
        else:
            sizes.append(file.size)
            stamps.append(file.stamp)
    layout, site, size = sorter.layout, sorter.site(root), np.asarray(sizes, np.int64)
    site.entries.damaged[:] = layout.damaged(site, size)
    folder = Folder(
        path=root,
        kind="store",
        entries=site.entries,
        short=layout.short(site, size),
        layout=layout,
        site=site,
        stamps=np.asarray(stamps, np.int64),
        others=others,
    )
    folder.hear(sorter)
    if linked_folders:
        folder.doubts.append(
            "Symbolic links to folders are not followed, and may hide entries: "
            f"{linked_folders:,}. Give each real folder as the target."
        )
    return folder
