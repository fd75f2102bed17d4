"""The changes that give a snapshot new keys and take pages out of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from kvaudit.core.changes import Changes, Move, NewFile
from kvaudit.core.columns import NONE, KeyBytes, Mask
from kvaudit.core.records import LOST
from kvaudit.core.scope import Scope
from kvaudit.stores.snapshot.folder import Folder
from kvaudit.stores.snapshot.index import Index, edited, read_texts
from kvaudit.stores.snapshot.manifest import INDEX, MANIFEST, Manifest, encode_manifest
from kvaudit.stores.snapshot.pages import PageSet
from kvaudit.stores.snapshot.shard import Pages, Shard, encode_header


@dataclass(frozen=True, repr=False, eq=False)
class Rewrite:
    """A snapshot's parts, and then what becomes of each row."""

    folder: Folder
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
        if dropped or self.scheme != self.manifest.scheme or not self._index_stands():
            manifest = encode_manifest({**self.document, "scheme": self.scheme, "shards": listed})
            new_files.append(NewFile(INDEX, self._index, INDEX, self.folder.size(INDEX) or 0))
            new_files.append(NewFile(MANIFEST, lambda: [manifest], MANIFEST))
            dropped |= {INDEX, MANIFEST}
        moves = [
            Move(name, None if name in dropped else name, stamp)
            for name, stamp in self.folder.stamps().items()
        ]
        return Changes(self.folder.path, lambda: moves, new_files, indivisible=True)

    def _kept_pages(self) -> Pages:
        """Ascending, so that a page's place here is its new number."""
        return np.sort(self.index.page[self.carried])

    def _index_stands(self) -> bool:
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
        # An index that has grown is read on to its end, which is where that is reported.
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
