"""An existing snapshot, and the changes that give it new keys."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from kvaudit.core.changes import Amount, Changes, Move, NewFile
from kvaudit.core.columns import NONE, KeyBytes, Mask
from kvaudit.core.errors import InputError
from kvaudit.core.records import LOST, Records
from kvaudit.core.request import Location
from kvaudit.core.scope import Scope
from kvaudit.stores.snapshot.index import (
    Index,
    IndexLine,
    edited,
    read_index,
    read_lines,
    read_texts,
)
from kvaudit.stores.snapshot.manifest import (
    FORMAT,
    INDEX,
    MANIFEST,
    Manifest,
    SnapshotFolder,
    encode_manifest,
    read_manifest,
)
from kvaudit.stores.snapshot.shards import Pages, PageSet, Shard, encode_header


@dataclass(frozen=True, repr=False, eq=False)
class Rewrite:
    """A snapshot's parts, and the new key of each row that is carried."""

    folder: SnapshotFolder
    manifest: Manifest
    document: Mapping[str, Any]
    index: Index
    pages: PageSet
    carried: Mask
    keys: KeyBytes
    parents: KeyBytes | None
    scheme: str
    new_scope: Callable[[Scope], Scope] | None

    def changes(self) -> Changes:
        listed: list[dict[str, Any]] = []
        new_files: list[NewFile] = []
        dropped: set[str] = set()
        shares = self.pages.by_shard(self._kept_pages())
        for number, (entry, (shard, own)) in enumerate(
            zip(self.manifest.shards, shares, strict=True)
        ):
            if len(own) < entry.pages:
                dropped.add(entry.file)
                if shard is None or not len(own):
                    continue
                size = (self.folder.size(entry.file) or 0) * len(own) // entry.pages
                chunks = partial(_shard_of, shard, own)
                new_files.append(NewFile(entry.file, chunks, entry.file, size))
            listed.append({**self.document["shards"][number], "pages": len(own)})
        if dropped or self.scheme != self.manifest.scheme or not self._index_is_unchanged():
            manifest = encode_manifest({**self.document, "scheme": self.scheme, "shards": listed})
            new_files.append(NewFile(INDEX, self._index, INDEX, self.folder.size(INDEX) or 0))
            new_files.append(NewFile(MANIFEST, lambda: [manifest], MANIFEST))
            dropped |= {INDEX, MANIFEST}
        moves = [
            Move(name, None if name in dropped else name, stamp)
            for name, stamp in self.folder.stamps().items()
        ]
        lost = self.index.page[~self.carried]
        pages = sum(len(own) for shard, own in self.pages.by_shard(np.unique(lost)) if shard)
        amount = Amount(len(lost), pages * (self.pages.format.size if self.pages.format else 0))
        return Changes(self.folder.path, lambda: moves, new_files, indivisible=True, dropped=amount)

    def _kept_pages(self) -> Pages:
        """Ascending, so that a page's place here is its new number."""
        return np.sort(self.index.page[self.carried])

    def _index_is_unchanged(self) -> bool:
        records = self.index.records
        if not len(records) or self.parents is None:
            return bool(self.carried.all())
        linked = records.parent >= 0
        return bool(
            self.carried.all()
            and (records.parent != LOST).all()
            and np.array_equal(self.keys, records.keys)
            and np.array_equal(self.parents[linked], records.keys[records.parent[linked]])
        )

    def _index(self) -> Iterator[bytes]:
        index, has_pages = self.index, bool(self.manifest.shards)
        pages, digests = np.searchsorted(self._kept_pages(), index.page), index.digest.copy()
        if has_pages:
            unhashed = self.carried & ~index.has_digest
            digests[unhashed] = self.pages.digests(index.page[unhashed])
        is_first = (index.records.parent == NONE).tolist()
        # If the index has grown, read it to its end: the error for that is raised there.
        rows = zip(
            read_texts(self.folder), chain(self.carried.tolist(), repeat(False)), strict=False
        )
        lines: list[bytes] = []
        for row, ((_, text), is_carried) in enumerate(rows):
            if not is_carried:
                continue
            changes: dict[str, object] = {"key": self.keys[row].tobytes().hex()}
            if self.parents is not None:
                changes["parent"] = None if is_first[row] else self.parents[row].tobytes().hex()
            if self.new_scope:
                scope = index.records.scopes[index.records.scope[row]]
                if (moved := self.new_scope(scope)) != scope:
                    changes["scope"] = moved.as_record()
            if has_pages:
                changes.update(page=int(pages[row]), digest=digests[row].tobytes().hex())
            lines.append(edited(text, changes))
            if len(lines) == 4096:
                yield b"".join(lines)
                lines.clear()
        yield b"".join(lines)


def _shard_of(shard: Shard, pages: Pages) -> Iterator[bytes]:
    yield encode_header(shard.page, len(pages), shard.metadata)
    yield from shard.chunks(pages)


def is_snapshot(path: str | Path) -> bool:
    """Whether a folder is meant as a snapshot. If it is broken, `Snapshot.open` says how."""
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

    def __init__(self, folder: SnapshotFolder) -> None:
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
        return cls(SnapshotFolder(Path(path)))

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
        """The row's page, without checking its digest."""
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
        """Notes on what `damaged` does not check."""
        own = {MANIFEST, INDEX, *(shard.file for shard in self._manifest.shards)}
        others = self._folder.stamps().keys() - own
        if not self.has_pages:
            yield "The snapshot has only an index, so no page was read."
        elif count := np.count_nonzero(~self._index.has_digest):
            yield f"Pages without a digest, which cannot be checked for corruption: {count:,}."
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
        return read_index(self._folder, self._pages.count)
