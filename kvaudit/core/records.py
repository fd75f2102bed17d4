"""Blocks as a cache recorded them: the lines of a snapshot's index, or an engine's events."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.columns import NONE, Ids, KeyBytes, Mask, Table, at_or_below, key_bytes
from kvaudit.core.request import Location, Media, Request, Tokens
from kvaudit.core.scheme import Kind
from kvaudit.core.scope import Scope

LOST = -2
"""As a record's parent: it has one, which the evidence does not hold."""


@dataclass(frozen=True, repr=False, eq=False)
class Records:
    """One row a record. Unlike a request, a record states its key and its parent."""

    file: str
    line: Ids
    keys: KeyBytes
    parent: Ids
    """The parent's row, `NONE` for a first block, or `LOST`."""
    scope: Ids
    scopes: Sequence[Scope]
    tokens: Tokens
    bounds: NDArray[np.int64]
    """Record i holds `tokens[bounds[i]:bounds[i + 1]]`."""
    media: Mapping[int, tuple[Media, ...]]
    """By row: the media that overlap the record, at offsets from its first token."""
    digests: Mapping[int, Mapping[int, bytes]]
    """By row: digest tokens, at positions from its first token."""
    foreign: Mask | None
    """Set only where writers are recorded."""
    disputed: Mask | None = None
    """Set only for a stream that contradicts itself: the rows whose hash it does so about."""

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def whole(self) -> Mask:
        """The rows whose chain can be followed to a first block."""
        return at_or_below(self.parent, self.parent == NONE)

    def location(self, row: int) -> Location:
        return Location(self.file, int(self.line[row]))

    def request(self, path: Sequence[int]) -> Request:
        """The tokens of consecutive records, under the scope of the last."""
        rows = np.asarray(path)
        starts = self.bounds[rows]
        lengths = self.bounds[rows + 1] - starts
        offsets = np.cumsum(lengths) - lengths
        tokens = self.tokens[np.repeat(starts - offsets, lengths) + np.arange(lengths.sum())]
        media: dict[tuple[str, int], int] = {}
        digests: dict[int, bytes] = {}
        if self.media or self.digests:
            for row, offset in zip(path, offsets.tolist(), strict=True):
                for item in self.media.get(row, ()):
                    place = (item.id, offset + item.offset)
                    media[place] = max(item.length, media.get(place, 0))
                for position, digest in self.digests.get(row, {}).items():
                    digests[offset + position] = digest
        return Request(
            tokens,
            self.scopes[self.scope[path[-1]]],
            tuple(Media(name, offset, length) for (name, offset), length in media.items()),
            digests,
            location=self.location(path[-1]),
        )

    def chains(self) -> Iterator[Request]:
        """Every whole chain, as a request of its last record's scope."""
        return map(self.request, self.paths(self.whole))

    def paths(self, whole: Mask) -> Iterator[list[int]]:
        """Paths from a first block, such that each `whole` record is on one of its own scope."""
        has_parent = whole & (self.parent >= 0)
        parents = self.parent[has_parent]
        is_tip = whole.copy()
        is_tip[parents[self.scope[parents] == self.scope[has_parent]]] = False
        parent = self.parent.tolist()
        for row in np.flatnonzero(is_tip).tolist():
            path = []
            while row != NONE:
                path.append(row)
                row = parent[row]
            yield path[::-1]


class RecordsBuilder:
    """Collects records in any order, and links each to its parent at the end."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._keys: list[bytes] = []
        self._parents: list[bytes | int | None] = []
        self._lines, self._scope = array("i"), array("i")
        self._scopes: Table[Scope] = Table()
        self._tokens, self._bounds = array("I"), array("q", [0])
        self._media: dict[int, tuple[Media, ...]] = {}
        self._digests: dict[int, Mapping[int, bytes]] = {}

    def add(
        self,
        line: int,
        key: bytes,
        parent: bytes | int | None,
        tokens: Sequence[int],
        scope: Scope,
        media: tuple[Media, ...] = (),
        digests: Mapping[int, bytes] | None = None,
    ) -> int:
        """Adds a record and returns its row. `parent` is a key, a row, `LOST`, or None."""
        row = len(self._keys)
        try:
            self._tokens += array(self._tokens.typecode, tokens)
        except OverflowError:
            self._tokens = array("Q", self._tokens) + array("Q", tokens)
        self._bounds.append(len(self._tokens))
        self._keys.append(key)
        self._parents.append(parent)
        self._lines.append(line)
        self._scope.append(self._scopes.id(scope))
        if media:
            self._media[row] = media
        if digests:
            self._digests[row] = digests
        return row

    def line(self, row: int) -> int:
        return self._lines[row]

    def parent_key(self, row: int) -> bytes | None:
        parent = self._parents[row]
        return self._keys[parent] if isinstance(parent, int) else parent

    def content(self, row: int) -> tuple[list[int], Mapping[int, bytes]]:
        """Its tokens, and its digest tokens by position."""
        tokens = self._tokens[self._bounds[row] : self._bounds[row + 1]]
        return tokens.tolist(), self._digests.get(row, {})

    def build(self, foreign: Sequence[bool] | None = None) -> Records:
        row_of: dict[bytes | None, int] = {None: NONE}
        for row, key in enumerate(self._keys):
            row_of.setdefault(key, row)
        parents = (p if isinstance(p, int) else row_of.get(p, LOST) for p in self._parents)
        return Records(
            file=self._file,
            line=np.asarray(self._lines, np.int32),
            keys=key_bytes(self._keys, max(map(len, self._keys), default=8)),
            parent=np.fromiter(parents, np.int32),
            scope=np.asarray(self._scope, np.int32),
            scopes=self._scopes.values,
            tokens=np.asarray(self._tokens),
            bounds=np.asarray(self._bounds, np.int64),
            media=self._media,
            digests=self._digests,
            foreign=None if foreign is None else np.asarray(foreign, np.bool_),
        )


class Releases(NamedTuple):
    """From `first` up to, but without, `before`. None leaves that end open."""

    first: str | None = None
    before: str | None = None


class Contradiction(Enum):
    TOKEN_COUNT = auto()
    TWO_PARENTS = auto()
    TWO_CONTENTS = auto()


class Mismatch(NamedTuple):
    """An event that contradicts itself, or an earlier one, about these hashes."""

    kind: Contradiction
    line: int
    keys: tuple[bytes, ...]


@dataclass(frozen=True, repr=False, eq=False)
class EventStream:
    senders: Mapping[str, Releases]
    """The engines, and their releases, that spell events like these. The likeliest comes first."""
    records: Records
    """A row for each block that was stored with its tokens, removed since or not."""
    live: KeyBytes
    """The distinct hashes in the engine's own pool at the end, as wide as those of `records`."""
    restated: Ids
    """By record: an earlier one that was still live under the same hash, or NONE.

    Set only for an engine whose tree holds a block once, so that the two are two blocks.
    """
    key_kind: Kind = "event"
    short_keys: bool = False
    """Whether each hash is the last 8 bytes of a longer key."""
    block_sizes: tuple[int, ...] = ()
    """Those that events show, commonest first. Only recomputing tells which one was hashed."""
    mismatches: tuple[Mismatch, ...] = ()
    gaps: tuple[str, ...] = ()
    """Why events may be missing, each as a sentence."""
    notes: tuple[str, ...] = ()

    @property
    def block_size(self) -> int | None:
        return next(iter(self.block_sizes), None)

    @property
    def reach(self) -> int:
        """The tokens past a block that its hash covers. A first block's record holds them too."""
        firsts = np.diff(self.records.bounds)[self.records.parent == NONE]
        if not (self.block_size and len(firsts)):
            return 0
        return max(int(np.bincount(firsts).argmax()) - self.block_size, 0)
