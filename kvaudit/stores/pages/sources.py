"""Reads pages out of a snapshot or a store folder."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from kvaudit.core.columns import Ids, Table
from kvaudit.core.errors import InputError
from kvaudit.core.pages import ELEMENT_BYTES, Geometry, PageLayout, Unsupported
from kvaudit.stores.folder import Folder
from kvaudit.stores.layout import PageKind, peek
from kvaudit.stores.pages.engines import kinds_of
from kvaudit.stores.snapshot.shards import DTYPES
from kvaudit.stores.snapshot.target import Indexed
from kvaudit.stores.target import Target


class PageSource(ABC):
    group: Ids
    """By entry. The pages of one group have one layout."""
    is_stated = False
    """Whether the target says which. Else it must be established from the pages."""

    @abstractmethod
    def layouts(self, group: int, geometry: Geometry, block_size: int) -> list[PageLayout]:
        """Raises Unsupported if there can be none."""

    @abstractmethod
    def read(self, entry: int) -> bytes | None:
        """None if it has gone since it was listed."""


def page_source(target: Target) -> PageSource:
    if isinstance(target, Folder):
        return _Files(target)
    if isinstance(target, Indexed) and target.snapshot.has_pages:
        return _Shards(target)
    raise InputError(f"--model: {target.path} holds no pages to compare")


class _Shards(PageSource):
    is_stated = True

    def __init__(self, target: Indexed) -> None:
        self._snapshot = target.snapshot
        self.group = np.zeros(len(target.entries), np.int32)

    def layouts(self, group: int, geometry: Geometry, block_size: int) -> list[PageLayout]:
        snapshot, (layers, heads, size) = self._snapshot, geometry
        dtype = {DTYPES[name][0]: name for name in ELEMENT_BYTES}.get(snapshot.dtype or "")
        if snapshot.layout == "opaque":
            raise Unsupported("the snapshot's layout is opaque")
        if dtype is None:
            raise Unsupported(f"no tolerance has been measured for {snapshot.dtype} pages")
        extents = {"H": heads, "N": block_size, "D": size}
        shape = (layers, 2, *(extents[axis] for axis in snapshot.layout))
        if shape != snapshot.page_shape:
            raise Unsupported(f"a page has shape {snapshot.page_shape}, and the model's {shape}")
        every = tuple(range(layers)), tuple(range(heads))
        return [PageLayout(f"LK{snapshot.layout}", dtype, *every, size, block_size)]

    def read(self, entry: int) -> bytes | None:
        return self._snapshot.read_row(entry)


class _Files(PageSource):
    def __init__(self, target: Folder) -> None:
        self._target = target
        kinds: Table[PageKind | str] = Table()
        self.group = kinds.ids(kinds_of(target.site))[target.entries.form]
        self._kinds = kinds.values
        # Equal prompts have equal keys under any model, and the others' pages would look wrong.
        models = {kind.model for kind in self._kinds if isinstance(kind, PageKind)} - {""}
        if len(models) > 1:
            raise InputError(
                f"--model: {target.path} holds pages of {len(models)} models. Choose one model's "
                "names with --only TEXT"
            )

    def layouts(self, group: int, geometry: Geometry, block_size: int) -> list[PageLayout]:
        return self._kind(group).layouts(geometry, block_size)

    def read(self, entry: int) -> bytes | None:
        data = peek(self._target.path, self._target.entries.name(entry), lambda file: file.read())
        return data and self._kind(int(self.group[entry])).payload(data)

    def _kind(self, group: int) -> PageKind:
        kind = self._kinds[group]
        if isinstance(kind, str):
            raise Unsupported(kind)
        return kind
