"""Records as evidence: each claims its whole chain for its own namespace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, product

import numpy as np

from kvaudit.audit.blocks import Blocks, BlocksBuilder, distinct_pairs
from kvaudit.audit.claims import owners
from kvaudit.audit.observed import match_keys
from kvaudit.core.columns import NONE, Ids, Mask, Words, key_bytes, marked
from kvaudit.core.numbering import fingerprints
from kvaudit.core.records import Records
from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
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

    guesser = _Guesser(builder, records, logged, logged_scope)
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

    def __init__(
        self, builder: BlocksBuilder, records: Records, logged: Blocks, logged_scope: Ids
    ) -> None:
        self._hasher, self._keys = builder.hasher, builder.keys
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
        scheme, size = self._hasher.schemes[0], self._hasher.block_size
        content = self._hasher.contents.last(
            request.head(max(len(request.tokens) - scheme.reach, 0))
        )
        if content is None:
            return not any(scheme.short_blocks for scheme in self._hasher.schemes)
        order, contents = self._by_content
        rows = order[contents.searchsorted(content) : contents.searchsorted(content, "right")]
        for row in rows.tolist():
            scope = self._scopes[self._logged.scope[row]]
            if not request.scope.agrees_with(scope):
                continue
            if not scheme.reach:
                return True
            # Equal blocks can still differ in the tokens after them, which only a key covers.
            last = key_bytes(
                _keys(scheme, replace(request, scope=scope), size)[-1:], scheme.key_size
            )
            if self._logged.keys[scheme][row] in self._keys.find(
                fingerprints(last, scheme.key_size)
            ):
                return True
        return False

    def _guess(self, request: Request, first: int) -> Scope | None:
        shown = request.scope
        explaining = self._logged_scope[first]
        likely = [] if explaining == NONE else [self._scopes[explaining]]
        agreeing = islice(filter(shown.agrees_with, chain(likely, self._scopes)), GUESSES)
        # What the event hides stays unknown.
        guesses = [*(Scope(scope.fields, shown.unknown) for scope in agreeing), shown]
        recorded, size = self._records.keys[first].tobytes(), self._hasher.block_size
        head = request.head(int(self._records.bounds[first + 1] - self._records.bounds[first]))
        # Newest first: an older scheme may leave the hidden field out, and then any guess fits.
        for scheme, guess in product(self._hasher.schemes[::-1], guesses):
            keys = _keys(scheme, replace(head, scope=guess), size)
            if any(key.startswith(recorded) or key.endswith(recorded) for key in keys):
                return guess
        return None


def _keys(scheme: Scheme, request: Request, block_size: int) -> list[bytes]:
    try:
        return scheme.keys(request, block_size)
    except ValueError:
        return []
