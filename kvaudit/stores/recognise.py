"""Tells what a target is from its content."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from kvaudit.core.errors import InputError
from kvaudit.stores.folder import read_folder, walk
from kvaudit.stores.indexed import read_snapshot
from kvaudit.stores.layout import Layout
from kvaudit.stores.snapshot import is_snapshot
from kvaudit.stores.target import Target
from kvaudit.stores.vllm import VllmLayout

LAYOUTS: tuple[Layout, ...] = (VllmLayout(),)

T = TypeVar("T")


def open_target(path: Path, *, only: str | None = None, read_pages: bool = False) -> Target:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        raise InputError(f"{path}: not a snapshot or an engine's store folder")
    if is_snapshot(path):
        if only:
            raise InputError(f"--only selects by file name, and {path} is a snapshot")
        return read_snapshot(path, read_pages=read_pages)
    layout, files = _layout_of(walk(path), lambda file: file.name, only)
    return read_folder(path, layout or LAYOUTS[0], files, only)


def _layout_of(
    items: Iterator[T], name_of: Callable[[T], str], only: str | None
) -> tuple[Layout | None, Iterable[T]]:
    """The layout that fits most of the first names that any fits, and all of the items again."""
    seen: list[T] = []
    while batch := list(islice(items, 1000)):
        seen += batch
        names = [name for name in map(name_of, batch) if (only or "") in name]
        fits = [sum(layout.parse(name) is not None for name in names) for layout in LAYOUTS]
        if any(fits):
            return LAYOUTS[fits.index(max(fits))], chain(seen, items)
    return None, seen
