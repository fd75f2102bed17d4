"""Records: blocks as a cache reported them, in a snapshot's index or in an engine's events.

Unlike a logged request, a record states its own key and its parent.
"""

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
"""In `Records.parent`: the record has a parent, but the evidence does not contain it."""


@dataclass(frozen=True, repr=False, eq=False)
class Records:
    """The records of one file, one in each row."""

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
    """For each row that has any: the media that overlap it, at offsets from its first token."""
    digests: Mapping[int, Mapping[int, bytes]]
    """For each row that has any: its digest tokens, at positions from its first token."""
    foreign: Mask | None
    """Whether each page was computed from another namespace's KV. None if the file does not say."""
    disputed: Mask | None = None
    """The rows about whose hash an event stream contradicts itself. None if it never does."""

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def whole(self) -> Mask:
        """The rows whose chain of parents can be followed back to a first block."""
        return at_or_below(self.parent, self.parent == NONE)

    def location(self, row: int) -> Location:
        return Location(self.file, int(self.line[row]))

    def request(self, path: Sequence[int]) -> Request:
        """Joins the records along a path into one request, with the scope of the last."""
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
        """Every unbroken chain as a request, with the scope of its last record."""
        return map(self.request, self.paths(self.whole))

    def paths(self, whole: Mask) -> Iterator[list[int]]:
        """Lists of rows, each from a first block down, that together cover the rows in `whole`.

        Each of those rows is on at least one path whose last record has the same scope.
        """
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
        """The record's tokens, and its digest tokens by position."""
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
    """A range of an engine's releases. It includes `first` and excludes `before`. None is open."""

    first: str | None = None
    before: str | None = None


class Contradiction(Enum):
    TOKEN_COUNT = auto()
    TWO_PARENTS = auto()
    TWO_CONTENTS = auto()


class Mismatch(NamedTuple):
    """An event that contradicts itself or an earlier event, and the hashes that this concerns."""

    kind: Contradiction
    line: int
    keys: tuple[bytes, ...]


@dataclass(frozen=True, repr=False, eq=False)
class EventStream:
    """What was read from one file of an engine's KV events."""

    senders: Mapping[str, Releases]
    """The engines and releases whose event format matches this file, the most likely first."""
    records: Records
    """One row for each block that was stored with its tokens, even if it was removed later."""
    live: KeyBytes
    """The distinct hashes still in the engine's prefix cache at the end of the stream."""
    restated: Ids
    """For each record: an earlier one with the same hash that had not been removed, or NONE.

    Set only for engines that store a block once, where the two must be different blocks.
    """
    key_kind: Kind = "event"
    short_keys: bool = False
    """Whether each hash is the last 8 bytes of a longer key."""
    block_sizes: tuple[int, ...] = ()
    """The sizes that events state, most common first. Only hashing shows which one keys use."""
    mismatches: tuple[Mismatch, ...] = ()
    gaps: tuple[str, ...] = ()
    """Sentences that say why events may be missing."""
    notes: tuple[str, ...] = ()

    @property
    def block_size(self) -> int | None:
        return next(iter(self.block_sizes), None)

    @property
    def reach(self) -> int:
        """How many tokens past a block its hash covers. A first block's record includes them."""
        firsts = np.diff(self.records.bounds)[self.records.parent == NONE]
        if not (self.block_size and len(firsts)):
            return 0
        return max(int(np.bincount(firsts).argmax()) - self.block_size, 0)
