"""Records as evidence: each claims its whole chain for its own namespace."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from kvaudit.audit.blocks import Blocks, BlocksBuilder
from kvaudit.audit.claims import owners
from kvaudit.audit.hashing import Hasher
from kvaudit.audit.observed import Observed, match_keys
from kvaudit.audit.scopes import distinct_pairs
from kvaudit.core.columns import NONE, Ids
from kvaudit.core.records import Records
from kvaudit.core.request import Request
from kvaudit.core.scope import Scope

BLOCKS_PER_BATCH = 1 << 16
GUESSES = 256
"""Logged scopes to try on a chain that hides its own and that no logged request explains."""


def add_records(builder: BlocksBuilder, observed: Observed, logged: Blocks) -> Ids:
    """Adds the records' claims. Returns each record's row, or NONE if it added none.

    A record with unknown fields adds no claim where a logged request that agrees with it
    explains its key.
    """
    records = observed.records
    logged_scope = _explaining_scopes(builder, observed, logged)
    unexplained = logged_scope == NONE
    for row in np.flatnonzero(unexplained)[
        np.unique(records.scope[unexplained], return_index=True)[1]
    ].tolist():
        builder.see(records.scopes[records.scope[row]], records.location(row))

    guesser = _Guesser(builder.hasher, records, logged, logged_scope)
    lengths = np.diff(records.bounds)
    row_of_record = np.full(len(records), NONE, np.int32)
    for paths in _batches(records.paths(observed.whole & unexplained)):
        hashed = builder.hasher(guesser.complete(records.request(path), path[0]) for path in paths)
        rows = builder.add(hashed)
        starts = np.cumsum(hashed.counts) - hashed.counts
        for path, start, count in zip(paths, starts.tolist(), hashed.counts.tolist(), strict=True):
            on_path = np.asarray(path)
            depth = (np.cumsum(lengths[on_path]) - 1) // builder.hasher.block_size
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


def _explaining_scopes(builder: BlocksBuilder, observed: Observed, logged: Blocks) -> Ids:
    """For each record with unknown fields, the logged scope that explains it, or NONE."""
    records = observed.records
    explaining = np.full(len(records), NONE, np.int32)
    partial = np.array([bool(scope.unknown) for scope in records.scopes], np.bool_)[records.scope]
    if not (len(logged) and partial.any()):
        return explaining
    key = match_keys(observed, builder.keys)
    owner = owners(logged, builder.hasher.schemes)[np.where(key < logged.key_count, key, NONE)]
    rows = np.flatnonzero(partial & (owner != NONE))
    scope = logged.scope[owner[rows]]
    pairs, pair_of_row = distinct_pairs(records.scope[rows], scope)
    agree = [logged.scopes.agree(records.scopes[a], logged.scopes.values[b]) for a, b in pairs]
    explaining[rows] = np.where(np.array(agree, np.bool_)[pair_of_row], scope, NONE)
    return explaining


def with_guess(shown: Scope, logged: Scope) -> Scope:
    """The logged scope's values, still marked as unknown where the event hides them."""
    return Scope(logged.fields, shown.unknown)


class _Guesser:
    """Fills a chain's unknown fields from the logged scope that reproduces its first key."""

    def __init__(self, hasher: Hasher, records: Records, logged: Blocks, logged_scope: Ids) -> None:
        self._hasher = hasher
        self._records = records
        self._scopes = logged.scopes.values
        self._logged_scope = logged_scope
        self._found: dict[tuple[int, Scope], Scope] = {}

    def complete(self, request: Request, first: int) -> Request:
        shown = request.scope
        if not (shown.unknown and self._scopes):
            return request
        if (first, shown) not in self._found:
            self._found[first, shown] = self._guess(request, first)
        return replace(request, scope=self._found[first, shown])

    def _guess(self, request: Request, first: int) -> Scope:
        shown = request.scope
        explaining = self._logged_scope[first]
        likely = [] if explaining == NONE else [self._scopes[explaining]]
        agreeing = filter(shown.agrees_with, chain(likely, self._scopes))
        for guess in (with_guess(shown, scope) for scope in islice(agreeing, GUESSES)):
            if self._reproduces(replace(request, scope=guess), first):
                return guess
        return shown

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
