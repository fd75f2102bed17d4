"""Tells what a target is from its content."""

from __future__ import annotations

from itertools import tee
from pathlib import Path

from kvaudit.core.errors import InputError
from kvaudit.stores.folder import read_folder, walk
from kvaudit.stores.indexed import read_snapshot
from kvaudit.stores.layouts import LAYOUTS, layout_of
from kvaudit.stores.listing import read_listing
from kvaudit.stores.named import Sorter
from kvaudit.stores.snapshot import is_snapshot
from kvaudit.stores.target import Target

__all__ = ["open_target", "read_listing"]


def open_target(path: Path, *, only: str | None = None, read_pages: bool = False) -> Target:
    if str(path) != "-" and not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if str(path) == "-" or not path.is_dir():
        return read_listing(path, only)
    if is_snapshot(path):
        if only:
            raise InputError(f"--only selects by file name, and {path} is a snapshot")
        return read_snapshot(path, read_pages=read_pages)
    files, first = tee(walk(path))
    layout = layout_of((file.name for file in first), only) or LAYOUTS[0]
    del first  # or it would hold on to every file
    return read_folder(path, Sorter(layout, LAYOUTS, only), files)
