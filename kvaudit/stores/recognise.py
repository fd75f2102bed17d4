"""Tells what a folder is from its content."""

from __future__ import annotations

from itertools import tee
from pathlib import Path

from kvaudit.core.errors import InputError
from kvaudit.files.walk import walk
from kvaudit.stores.folder import read_folder
from kvaudit.stores.indexed import read_snapshot
from kvaudit.stores.layouts import LAYOUTS, layout_of
from kvaudit.stores.named import Sorter
from kvaudit.stores.snapshot import is_snapshot
from kvaudit.stores.target import Target


def open_folder(path: Path, only: str | None = None) -> Target:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if is_snapshot(path):
        if only:
            raise InputError(f"--only selects by file name, and {path} is a snapshot")
        return read_snapshot(path)
    nested: list[str] = []
    files, first = tee(walk(path, nested))
    layout = layout_of((file.name for file in first), only) or LAYOUTS[0]
    del first  # or it would hold on to every file
    folder = read_folder(path, Sorter(layout, LAYOUTS, only), files)
    folder.nested = nested
    return folder
