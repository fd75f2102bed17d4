"""Collects every distinct block in the evidence, with its scope and its key under each scheme.

Blocks are rows of NumPy columns. Each row points to its parent, so the rows form the prefix tree
that a cache with perfect keys would have: two namespaces never share a row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import merge

import numpy as np

from kvaudit.core.columns import NONE, Column, Ids, KeyBytes, Mask, Table, Words, marked, slices
from kvaudit.core.hasher import Hasher, mix
from kvaudit.core.links import Links, Refusals
from kvaudit.core.numbering import Numbering
from kvaudit.core.request import NO_PRODUCER, Location, Producer
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import ADAPTER_FIELDS, FIELDS, SECRET_FIELDS, Namespace, Scope

MAX_SIGHTINGS = 20
"""How many lines of the evidence are remembered for each scope."""
_ANY = object()


@dataclass(frozen=True, repr=False, eq=False)
class Blocks:
    """One row for each distinct block. A repeated request adds no row.

    A block has several rows if its requests differ in spelling, producer or keys.
    """

    parent: Ids
    scope: Ids
    """Each row's index into `scopes`."""
    content: Words
    """A hash of each row's whole prefix. See `core.hasher.Contents`."""
    keys: Mapping[Scheme, Ids]
    """For each scheme, the number of each row's key, or NONE if the scheme gives it no key."""
    key_count: int
    """How many keys are numbered, stored ones included."""
    new_keys: KeyBytes | None
    """Each row's full key under the new scheme, if the command needs new names."""
    scopes: Scopes
    refusals: Refusals
    origins: Ids
    """Four columns for each request that added rows: its first row, file, line and producer."""
    files: list[str]
    producers: list[Producer]
    recorded: slice
    """The rows that came from events or an index, and not from a request log."""
    pool: PoolBlocks | None = None

    def __len__(self) -> int:
        return len(self.parent)

    def keys_of(self, schemes: Iterable[Scheme], rows: np.ndarray) -> Mask:
        """The keys that the rows claim under any of the schemes."""
        return marked(np.concatenate([self.keys[s][rows] for s in schemes]), self.key_count)

    def rows_claiming(self, schemes: Iterable[Scheme], keys: Mask) -> Mask:
        """The rows that claim one of the keys under any of the schemes."""
        rows: Mask = np.any([keys[self.keys[scheme]] for scheme in schemes], axis=0)
        return rows

    def origin(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the request that added it, as an argument for `location`."""
        return np.searchsorted(self.origins[:, 0], rows, side="right") - 1

    def location(self, origin: int) -> Location:
        _, file, line, _ = self.origins[origin].tolist()
        return Location(self.files[file], line)

    def producer(self) -> Ids:
        """Each row's index into `producers`."""
        return np.repeat(self.origins[:, 3], np.diff(self.origins[:, 0], append=len(self)))


@dataclass(frozen=True, repr=False, eq=False)
class PoolBlocks:
    """Each request's first block in the prefix cache of the engine in front. See `engine_pool`."""

    blocks: Blocks
    links: Ids
    """Pairs of rows: a request's first block in the store, and its first block in `blocks`."""


class Scopes:
    """The distinct scopes in the evidence, and which of them are the same namespace."""

    def __init__(self, values: Sequence[Scope], sightings: Sequence[Sequence[Location]]) -> None:
        self.values = values
        self.sightings = sightings
        """For each scope, the first few lines of the evidence that have it."""
        namespaces: Table[Namespace] = Table()
        self.namespace = namespaces.ids(scope.namespace for scope in values)
        """For each scope, the id of its namespace."""
        self.partial = np.array([bool(scope.unknown) for scope in values], np.bool_)
        """For each scope, whether it has a field that the evidence cannot show."""

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def spellings(self) -> dict[Namespace, list[Scope]]:
        """The scopes of each namespace."""
        spellings = defaultdict(list)
        for scope in self.values:
            spellings[scope.namespace].append(scope)
        return dict(spellings)

    def agree(self, first: Scope, second: Scope) -> bool:
        """Whether two scopes may be the same namespace."""
        if first.namespace == second.namespace:
            return True
        # A logged adapter may have had several ids, and an event shows only one. So try them all.
        return any(
            partial.agrees_with(spelling)
            for partial, other in ((first, second), (second, first))
            if partial.unknown
            for spelling in ([other] if other.unknown else self.spellings[other.namespace])
        )

    def agreeing(self, scope: Scope) -> Iterator[int]:
        """The ids of the scopes that `scope.agrees_with`, in order, without trying them all."""
        settled = _settled_fields(scope)
        if "lora_path" in settled:  # one adapter can have several ids
            settled.pop("lora_id", None)
        by_field = (
            (self._by_field.get((name, value), ()), self._by_field.get((name, _ANY), ()))
            for name, value in settled.items()
        )
        fewest = min(by_field, key=lambda ids: sum(map(len, ids)), default=[range(len(self))])
        return (each for each in merge(*fewest) if scope.agrees_with(self.values[each]))

    @cached_property
    def _by_field(self) -> Mapping[tuple[str, object], Sequence[int]]:
        ids = defaultdict(list)
        for number, settled in enumerate(map(_settled_fields, self.values)):
            for name in FIELDS:
                ids[name, settled.get(name, _ANY)].append(number)
        return ids

    def differ(self, first: Ids, second: Ids) -> Mask:
        """For each row of two columns of scope ids, whether the namespaces certainly differ."""
        differ: Mask = self.namespace[first] != self.namespace[second]
        if not self.partial.any():
            return differ
        unsure = np.flatnonzero(differ & (self.partial[first] | self.partial[second]))
        pairs, pair_of_row = distinct_pairs(first[unsure], second[unsure])
        agree = [self.agree(self.values[a], self.values[b]) for a, b in pairs]
        differ[unsure] = ~np.array(agree, np.bool_)[pair_of_row]
        return differ


def _settled_fields(scope: Scope) -> dict[str, object]:
    """The fields that the scope is known to have, with their values, or to lack, with None."""
    namespace = scope.namespace
    fields = {name: getattr(namespace, name) for name in SECRET_FIELDS if name not in scope.unknown}
    if namespace.adapter:
        return fields | {f: value for f in ADAPTER_FIELDS if (value := scope.shown(f)) is not None}
    if scope.unknown.issuperset(ADAPTER_FIELDS):
        return fields
    return fields | dict.fromkeys(ADAPTER_FIELDS)


class BlocksBuilder:
    """Builds `Blocks` from batches of `Links`. It numbers new keys in `keys`."""

    def __init__(self, hasher: Hasher, keys: Numbering) -> None:
        self.hasher = hasher
        self.keys = keys
        self._rows = Numbering(words=2)
        self._rows.reserve(len(keys) * 21 // 20)  # there is about a block for each stored key
        self._parent, self._scope = Column(np.int32), Column(np.int32)
        self._keys_by_scheme = {scheme: Column(np.int32) for scheme in hasher.schemes}
        self._new_keys = Column(np.uint8, hasher.keep.key_size) if hasher.keep else None
        self._origins = Column(np.int32, 4)
        self._producers: Table[Producer] = Table()
        self._producers.id(NO_PRODUCER)
        self._pool = BlocksBuilder(hasher.pool, Numbering(words=2)) if hasher.pool else None
        self.recorded = slice(0)
        self._pool_links = Column(np.int32, 2)
        self._files: Table[str] = Table()
        self._scopes: Table[Scope] = Table()
        self._sightings: list[list[Location]] = []
        self._refusals: Refusals = {}

    def __len__(self) -> int:
        return len(self._rows)

    def see(self, scope: Scope, location: Location | None) -> int:
        """Records that a scope occurs at a location, and returns the scope's id."""
        number = self._scopes.id(scope)
        if number == len(self._sightings):
            self._sightings.append([])
        seen = self._sightings[number]
        if location and len(seen) < MAX_SIGHTINGS and location not in seen:
            seen.append(location)
        return number

    def add(self, links: Links) -> Ids:
        """Adds the blocks that are new, and returns the row of every block in the batch."""
        seen = zip(links.scope.tolist(), links.locations, strict=True)
        scope_of_request = np.array([self.see(links.scopes[s], at) for s, at in seen], np.int32)
        scope = np.repeat(scope_of_request, links.counts)
        known = len(self._rows)
        producer = self._producers.ids(links.producers)
        rows = self._rows.number(_row_identities(links, scope_of_request, producer))
        # Rows are numbered in order, so a new block's number exceeds all before it.
        highest_before = np.maximum.accumulate(np.concatenate(([known - 1], rows)))[:-1]
        new = np.flatnonzero(rows > highest_before)

        ends = np.cumsum(links.counts)
        request = np.searchsorted(ends, new, side="right")
        is_first_block = new == (ends - links.counts)[request]
        self._parent.extend(np.where(is_first_block, NONE, rows[new - 1]))
        self._scope.extend(scope[new])
        for column, words, has_key in zip(
            self._keys_by_scheme.values(), links.fingerprints, links.has_key, strict=True
        ):
            numbers, is_keyed = np.full(len(new), NONE, np.int32), has_key[new]
            numbers[is_keyed] = self.keys.number(words.take(new[is_keyed], axis=0))
            column.extend(numbers)
        if self._new_keys is not None and links.new_keys is not None:
            self._new_keys.extend(links.new_keys.take(new, axis=0))
        self._note_origins(links, request, known, producer)
        if self._pool is not None and links.pool is not None:
            self._link_to_pool(links, rows, links.pool, self._pool.add(links.pool))
        for cause, refusal in links.refusals.items():
            self._refusals.setdefault(cause, replace(refusal, count=0)).count += refusal.count
        return rows

    def _link_to_pool(self, links: Links, rows: Ids, pool: Links, pool_rows: Ids) -> None:
        has_both = (links.counts > 0) & (pool.counts > 0)
        ours, theirs = ((np.cumsum(each.counts) - each.counts)[has_both] for each in (links, pool))
        self._pool_links.extend(
            np.unique(np.stack((rows[ours], pool_rows[theirs]), axis=1), axis=0)
        )

    def _note_origins(
        self, links: Links, request_of_new_row: np.ndarray, known: int, producer: Ids
    ) -> None:
        requests, firsts = np.unique(request_of_new_row, return_index=True)
        places = (links.locations[request] or Location("", 0) for request in requests.tolist())
        origins = [
            (known + first, self._files.id(place.file), place.line, made_by)
            for first, place, made_by in zip(firsts, places, producer[requests], strict=True)
        ]
        self._origins.extend(np.array(origins, np.int32).reshape(-1, 4))

    def build(self) -> Blocks:
        """The blocks added so far. More can be added afterwards."""
        return Blocks(
            parent=self._parent.values,
            scope=self._scope.values,
            content=self._rows.values[:, 0],
            keys={scheme: column.values for scheme, column in self._keys_by_scheme.items()},
            key_count=len(self.keys),
            new_keys=None if self._new_keys is None else self._new_keys.values,
            scopes=Scopes(list(self._scopes.values), self._sightings),
            refusals={cause: replace(refusal) for cause, refusal in self._refusals.items()},
            origins=self._origins.values,
            files=self._files.values,
            producers=list(self._producers.values),
            recorded=self.recorded,
            pool=None
            if self._pool is None
            else PoolBlocks(self._pool.build(), self._pool_links.values),
        )


def _row_identities(links: Links, scope: Ids, producer: Ids) -> Words:
    """Two words for each block, equal only for blocks that share a row.

    `scope` and `producer` have one value for each request.
    """
    # Include the keys: they can also depend on lookahead tokens, or on where the output began.
    rest = np.repeat((producer.astype(np.int64) << 32 | scope).astype(np.uint64), links.counts)
    for words in links.fingerprints:
        rest = mix(rest) + words[:, 0]
    return np.stack((links.content, rest), axis=1)


def distinct_pairs(first: Ids, second: Ids) -> tuple[list[tuple[int, int]], np.ndarray]:
    """The distinct pairs in two columns of ids, and for each row the index of its pair."""
    pairs, pair_of_row = Numbering(words=1), np.empty(len(first), np.int32)
    for part in slices(len(first)):
        packed = first[part].astype(np.int64) << 32 | second[part]
        pair_of_row[part] = pairs.number(packed.view(np.uint64)[:, None])
    packed, order = np.unique(pairs.values.view(np.int64)[:, 0], return_inverse=True)
    return [divmod(pair, 1 << 32) for pair in packed.tolist()], order.astype(np.int32)[pair_of_row]
