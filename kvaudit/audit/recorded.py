"""Records as evidence: each claims its whole chain for its own namespace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

import numpy as np

from kvaudit.audit.blocks import Blocks, BlocksBuilder
from kvaudit.audit.claims import owners
from kvaudit.audit.hashing import Hasher
from kvaudit.audit.keys import marked
from kvaudit.audit.observed import match_keys
from kvaudit.audit.scopes import distinct_pairs
from kvaudit.core.columns import NONE, Ids, Mask, Words
from kvaudit.core.records import Records
from kvaudit.core.request import Request
from kvaudit.core.scope import Scope

BLOCKS_PER_BATCH = 1 << 16
GUESSES = 256
"""Logged scopes to try on a chain that hides its own and that no logged request explains."""


def add_records(builder: BlocksBuilder, records: Records, logged: Blocks) -> Ids:
    """Adds the records' claims. Returns each record's row, or NONE if it added none.

    A record with unknown fields adds no claim where a logged request that agrees with it
    explains its key.
    """
    logged_scope = _explaining_scopes(builder, records, logged)
    unexplained = logged_scope == NONE
    for number, row in zip(*np.unique(records.scope, return_index=True), strict=True):
        scope = records.scopes[number]
        if not (scope.unknown and any(map(scope.agrees_with, logged.scopes.values))):
            builder.see(scope, records.location(row))

    guesser = _Guesser(builder.hasher, records, logged, logged_scope)
    lengths, size = np.diff(records.bounds), builder.hasher.block_size
    row_of_record = np.full(len(records), NONE, np.int32)
    for batch in _batches(records.paths(records.whole & unexplained)):
        chains = [(path, guesser.complete(records.request(path), path[0])) for path in batch]
        paths = [path for path, request in chains if request]
        hashed = builder.hasher(request for _, request in chains if request)
        rows = builder.add(hashed)
        starts = np.cumsum(hashed.counts) - hashed.counts
        for path, start, count in zip(paths, starts.tolist(), hashed.counts.tolist(), strict=True):
            on_path = np.asarray(path)
            reach = max(lengths[path[0]] - size, 0)  # a first record holds its lookahead too
            depth = (np.cumsum(lengths[on_path]) - reach - 1) // size
            own = (records.scope[on_path] == records.scope[path[-1]]) & (depth >= 0)
            own &= depth < count
            row_of_record[on_path[own]] = rows[start + depth[own]]
    return row_of_record


def _batches(paths: Iterator[list[int]]) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    size = 0
    for path in paths:
        batch.append(path)
        size += len(path)
        if size >= BLOCKS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _explaining_scopes(builder: BlocksBuilder, records: Records, logged: Blocks) -> Ids:
    """For each record with unknown fields, a logged scope that explains it, or NONE."""
    explaining = np.full(len(records), NONE, np.int32)
    partial = np.array([bool(scope.unknown) for scope in records.scopes], np.bool_)[records.scope]
    if not (len(logged) and partial.any()):
        return explaining
    key = match_keys(records, builder.keys)
    key[key >= logged.key_count] = NONE
    owner = owners(logged, builder.hasher.schemes)[key]
    rows = np.flatnonzero(partial & (owner != NONE))
    scope = logged.scope[owner[rows]]
    pairs, pair_of_row = distinct_pairs(records.scope[rows], scope)
    agree = [logged.scopes.agree(records.scopes[a], logged.scopes.values[b]) for a, b in pairs]
    explaining[rows] = np.where(np.array(agree, np.bool_)[pair_of_row], scope, NONE)

    rows = rows[explaining[rows] == NONE]
    claimants = _claimants(logged, marked(key[rows], logged.key_count))
    for row in rows.tolist():
        shown, values = records.scopes[records.scope[row]], logged.scopes.values
        agreeing = (each for each in claimants[key[row]] if shown.agrees_with(values[each]))
        explaining[row] = next(agreeing, NONE)
    return explaining


def _claimants(logged: Blocks, wanted: Mask) -> dict[int, list[int]]:
    """The first few scopes that claim each wanted key."""
    found: dict[int, list[int]] = defaultdict(list)
    for claimed in logged.keys.values():
        rows = wanted[claimed]
        for key, scope in distinct_pairs(claimed[rows], logged.scope[rows])[0]:
            if len(found[key]) < GUESSES:
                found[key].append(scope)
    return found


class _Guesser:
    """Fills a chain's unknown fields from the logged scope that reproduces its first key."""

    def __init__(self, hasher: Hasher, records: Records, logged: Blocks, logged_scope: Ids) -> None:
        self._hasher = hasher
        self._records = records
        self._logged = logged
        self._scopes = logged.scopes.values
        self._logged_scope = logged_scope
        self._found: dict[tuple[int, Scope], Scope | None] = {}

    def complete(self, request: Request, first: int) -> Request | None:
        """None if the chain's hashes cannot be checked, and the log has it already."""
        shown = request.scope
        if not (shown.unknown and self._scopes):
            return request
        if (first, shown) not in self._found:
            self._found[first, shown] = self._guess(request, first)
        if guess := self._found[first, shown]:
            return replace(request, scope=guess)
        return None if self._is_logged(request) else request

    @cached_property
    def _by_content(self) -> tuple[np.ndarray, Words]:
        order = np.argsort(self._logged.content)
        return order, self._logged.content[order]

    def _is_logged(self, request: Request) -> bool:
        content = self._hasher.contents.last(request)
        if content is None:
            return not any(scheme.short_blocks for scheme in self._hasher.schemes)
        order, contents = self._by_content
        rows = order[contents.searchsorted(content) : contents.searchsorted(content, "right")]
        return any(request.scope.agrees_with(self._scopes[s]) for s in self._logged.scope[rows])

    def _guess(self, request: Request, first: int) -> Scope | None:
        shown = request.scope
        explaining = self._logged_scope[first]
        likely = [] if explaining == NONE else [self._scopes[explaining]]
        agreeing = filter(shown.agrees_with, chain(likely, self._scopes))
        for scope in islice(agreeing, GUESSES):
            guess = Scope(scope.fields, shown.unknown)  # what the event hides stays unknown
            if self._reproduces(replace(request, scope=guess), first):
                return guess
        return None

    def _reproduces(self, request: Request, first: int) -> bool:
        recorded = self._records.keys[first].tobytes()
        length = int(self._records.bounds[first + 1] - self._records.bounds[first])
        for scheme in self._hasher.schemes:
            try:
                keys = scheme.keys(request.head(length + scheme.reach), self._hasher.block_size)
            except ValueError:
                continue
            if any(key.startswith(recorded) or key.endswith(recorded) for key in keys):
                return True
        return False
