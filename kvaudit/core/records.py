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

from kvaudit.core.columns import NONE, Ids, KeyBytes, Mask, Table, at_or_below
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


def extended(tokens: array[int], more: list[int]) -> array[int]:
    """Appends to `tokens`, or to a 64-bit copy if a token needs that."""
    try:
        tokens.fromlist(more)
    except OverflowError:
        return array("Q", tokens) + array("Q", more)
    return tokens


class Record(NamedTuple):
    """What makes two records equal."""

    key: bytes
    parent: bytes | int | None
    """A row, or else a key that no earlier record has."""
    tokens: list[int]
    scope: int
    """An id from `RecordsBuilder.scopes`."""
    media: tuple[Media, ...]
    digests: Mapping[int, bytes] | None


class RecordsBuilder:
    """Collects records in any order, and links each to its parent at the end."""

    def __init__(self, file: str) -> None:
        self._file = file
        self.scopes: Table[Scope] = Table()
        self._keys: list[bytes] = []
        self._lines, self._scope, self._parent = array("i"), array("i"), array("i")
        self._later_parents: dict[int, bytes] = {}
        self._tokens, self._bounds = array("I"), array("q", [0])
        self._media: dict[int, tuple[Media, ...]] = {}
        self._digests: dict[int, Mapping[int, bytes]] = {}

    def add(self, line: int, record: Record) -> int:
        """Adds a record and returns its row."""
        key, parent, tokens, scope, media, digests = record
        row = len(self._keys)
        self._tokens = extended(self._tokens, tokens)
        self._bounds.append(len(self._tokens))
        self._keys.append(key)
        if isinstance(parent, bytes):
            self._later_parents[row], parent = parent, LOST
        self._parent.append(NONE if parent is None else parent)
        self._lines.append(line)
        self._scope.append(scope)
        if media:
            self._media[row] = media
        if digests:
            self._digests[row] = digests
        return row

    def add_chain(self, line: int, parent: int, keys: list[bytes], tokens: list[int]) -> range:
        """Adds equally long records below a row, one under the other and in that row's scope."""
        rows, size = range(len(self._keys), len(self._keys) + len(keys)), len(tokens) // len(keys)
        self._tokens = extended(self._tokens, tokens)
        self._bounds.extend(range(self._bounds[-1] + size, len(self._tokens) + 1, size))
        self._keys += keys
        self._parent.fromlist([parent, *rows[:-1]])
        self._lines += array("i", [line]) * len(keys)
        self._scope += array("i", [self._scope[parent]]) * len(keys)
        return rows

    def __getitem__(self, row: int) -> Record:
        parent = self._parent[row]
        return Record(
            self._keys[row],
            parent if parent >= 0 else self._later_parents.get(row),
            self._tokens[self._bounds[row] : self._bounds[row + 1]].tolist(),
            self._scope[row],
            self._media.get(row, ()),
            self._digests.get(row),
        )

    def line(self, row: int) -> int:
        return self._lines[row]

    def scope(self, row: int) -> Scope:
        return self.scopes.values[self._scope[row]]

    def parent_key(self, row: int) -> bytes | None:
        parent = self._parent[row]
        return self._keys[parent] if parent >= 0 else self._later_parents.get(row)

    def build(self, width: int) -> Records:
        parent = np.array(self._parent, np.int32)
        if wanted := set(self._later_parents.values()):
            rows = reversed(range(len(self._keys)))
            first = {self._keys[row]: row for row in rows if self._keys[row] in wanted}
            for row, key in self._later_parents.items():
                parent[row] = first.get(key, LOST)
        return Records(
            file=self._file,
            line=np.asarray(self._lines, np.int32),
            keys=np.frombuffer(b"".join(self._keys), np.uint8).reshape(len(parent), width),
            parent=parent,
            scope=np.asarray(self._scope, np.int32),
            scopes=self.scopes.values,
            tokens=np.asarray(self._tokens),
            bounds=np.asarray(self._bounds, np.int64),
            media=self._media,
            digests=self._digests,
            foreign=None,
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
