"""Reads the pages of a snapshot or a store as raw bytes, with the layouts they may be in."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from kvaudit.core.columns import Ids, Table
from kvaudit.core.entries import Form
from kvaudit.core.errors import InputError
from kvaudit.core.pages import ELEMENT_BYTES, Geometry, PageLayout, Unsupported
from kvaudit.stores.layout import PARTIAL_PAGES, PageKind
from kvaudit.stores.snapshot.shards import DTYPES
from kvaudit.stores.snapshot.target import SnapshotTarget
from kvaudit.stores.store import StoreTarget
from kvaudit.stores.target import Target


class PageSource(ABC):
    group: Ids
    """By entry. The pages of one group have one layout."""
    is_stated = False
    """Whether the target states the layout. If not, the pages must show it."""

    @abstractmethod
    def layouts(self, group: int, geometry: Geometry, block_size: int) -> list[PageLayout]:
        """The layouts that a group's pages may have. Raises Unsupported if there is none."""

    @abstractmethod
    def read(self, entry: int) -> bytes | None:
        """None if the page was evicted after it was listed."""


def page_source(target: Target) -> PageSource:
    if isinstance(target, StoreTarget):
        return _Files(target)
    if isinstance(target, SnapshotTarget) and target.snapshot.has_pages:
        return _Shards(target)
    raise InputError(f"--model: {target.path} holds no pages to compare")


class _Shards(PageSource):
    is_stated = True

    def __init__(self, target: SnapshotTarget) -> None:
        self._snapshot = target.snapshot
        self.group = np.zeros(len(target.entries), np.int32)

    def layouts(self, group: int, geometry: Geometry, block_size: int) -> list[PageLayout]:
        snapshot, (layers, heads, size) = self._snapshot, geometry
        dtype = {DTYPES[name][0]: name for name in ELEMENT_BYTES}.get(snapshot.dtype or "")
        if snapshot.layout == "opaque":
            raise Unsupported("the snapshot's layout is opaque, so its pages cannot be decoded")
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
    def __init__(self, target: StoreTarget) -> None:
        self._target = target
        kinds: Table[PageKind | str] = Table()
        self.group = kinds.ids(map(self._kind_of, target.entries.forms))[target.entries.form]
        self._kinds = kinds.values
        # Equal prompts have equal keys under any model, so other models' pages would look wrong.
        models = {kind.model for kind in self._kinds if isinstance(kind, PageKind)} - {""}
        if len(models) > 1:
            raise InputError(
                f"--model: {target.label} holds pages of {len(models)} models. Choose one model's "
                "names with --only TEXT"
            )

    def layouts(self, group: int, geometry: Geometry, block_size: int) -> list[PageLayout]:
        kind = self._kinds[group]
        if isinstance(kind, str):
            raise Unsupported(kind)
        return kind.layouts(geometry, block_size)

    def read(self, entry: int) -> bytes | None:
        target, name = self._target, self._target.entries.name(entry)
        body = None if target.halves is None else target.layout.body_of(name)
        data = target.backend.read(body or name)
        return data and data[target.layout.header_size(data, len(data)) :]

    def _kind_of(self, form: Form) -> PageKind | str:
        kind = self._target.layout.page_kind(self._target.store, form)
        return PARTIAL_PAGES if isinstance(kind, PageKind) and kind.rank >= kind.ranks else kind
