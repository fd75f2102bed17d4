"""An existing snapshot. Nothing here writes to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from kvaudit.core.changes import Changes
from kvaudit.core.columns import KeyBytes, Mask
from kvaudit.core.errors import InputError
from kvaudit.core.records import Records
from kvaudit.core.request import Location
from kvaudit.core.scope import Scope
from kvaudit.stores.snapshot.folder import Folder
from kvaudit.stores.snapshot.index import Index, IndexLine, read_lines
from kvaudit.stores.snapshot.manifest import FORMAT, INDEX, MANIFEST, read_manifest
from kvaudit.stores.snapshot.pages import PageSet
from kvaudit.stores.snapshot.rewrite import Rewrite


def is_snapshot(path: str | Path) -> bool:
    """Whether a folder is meant as one. It may be broken: `Snapshot.open` then says how."""
    manifest = Path(path, MANIFEST)
    try:
        if os.path.lexists(manifest) and os.path.lexists(Path(path, INDEX)):
            return True
        if manifest.is_symlink() or not manifest.is_file():
            return False
        with manifest.open("rb") as file:
            return FORMAT.encode() in file.read(1 << 20)
    except OSError:
        return False


class Snapshot:
    """A snapshot as it stood when opened. Reading a file that has changed since is an error."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._manifest, self._document = read_manifest(folder)
        if folder.size(INDEX) is None:
            raise InputError(f"{folder.path / INDEX}: no such file")
        self._pages = PageSet(folder, self._manifest)
        page = self._pages.format
        self.path = folder.path
        self.scheme = self._manifest.scheme
        self.block_size = self._manifest.block_size
        self.layout = self._manifest.layout
        self.has_pages = bool(self._manifest.shards)
        """False for an index alone."""
        self.dtype = page.dtype if page else None
        """As safetensors names it. None, like `page_shape`, if no shard can be read."""
        self.page_shape = page.shape if page else None

    @classmethod
    def open(cls, path: str | Path) -> Snapshot:
        """Reads the manifest and the shards' headers. The index is validated when it is read."""
        return cls(Folder(Path(path)))

    def lines(self) -> Iterator[IndexLine]:
        return read_lines(self._folder)

    def records(self) -> Records:
        """Row i is the i-th of `lines()`."""
        return self._index.records

    def read_page(self, line: IndexLine) -> bytes:
        page = self._pages.read(line.page)
        place = Location(str(self.path / INDEX), line.number)
        if page is None:
            raise InputError(f"{place}: its page is missing, or in a damaged shard")
        if line.digest is not None and xxhash.xxh3_128_digest(page) != line.digest:
            raise InputError(f"{place}: its page does not match its digest")
        return page

    def read_row(self, row: int) -> bytes | None:
        """Its page, with no check of the digest."""
        return self._pages.read(int(self._index.page[row]))

    def damaged(self, read_pages: bool) -> Mask:
        """By row: whether the page is missing or, with `read_pages`, differs from its digest."""
        index = self._index
        if not self.has_pages:
            return np.zeros(len(index.page), np.bool_)
        damaged = self._pages.missing(index.page)
        if read_pages:
            rows = ~damaged & index.has_digest
            damaged[rows] = (self._pages.digests(index.page[rows]) != index.digest[rows]).any(1)
        return damaged

    def zero_pages(self) -> Mask:
        """By row: whether the page holds only zeros, and has no digest that says it should."""
        index, page = self._index, self._pages.format
        rows = ~index.has_digest & ~self.damaged(read_pages=False) & (page is not None)
        if page and rows.any():
            zeros = np.frombuffer(xxhash.xxh3_128_digest(bytes(page.size)), np.uint8)
            rows[rows] = (self._pages.digests(index.page[rows]) == zeros).all(axis=1)
        return rows

    def unverified(self) -> Iterator[str]:
        """What `damaged` cannot vouch for."""
        own = {MANIFEST, INDEX, *(shard.file for shard in self._manifest.shards)}
        others = self._folder.stamps().keys() - own
        if not self.has_pages:
            yield "The snapshot is an index alone, so no page was read."
        elif count := np.count_nonzero(~self._index.has_digest):
            yield f"Pages without a digest, in which a wrong byte cannot be noticed: {count:,}."
        if others:
            yield f"Leftover files, which the manifest does not name: {len(others):,}."

    def rewrite(
        self,
        carried: Mask,
        keys: KeyBytes,
        parents: KeyBytes | None,
        scheme: str,
        new_scope: Callable[[Scope], Scope] | None = None,
    ) -> Changes:
        """The changes that leave only the `carried` rows, under their new keys.

        `keys` and `parents` go by row, and are exactly as wide as a key of `scheme`; without
        `parents`, each line keeps its own. A recorded digest is passed on unchecked.
        """
        if (carried & self.damaged(read_pages=False)).any():
            raise ValueError("a row whose page is missing cannot be carried")
        parts = self._folder, self._manifest, self._document, self._index, self._pages
        return Rewrite(*parts, carried, keys, parents, scheme, new_scope).changes()

    @cached_property
    def _index(self) -> Index:
        return Index.of(str(self.path / INDEX), self.lines(), self._pages.count)
