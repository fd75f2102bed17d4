"""Adds the blocks of events and index lines to those of the request log.

A record claims its whole chain, from the first block down, for its own namespace. So each chain is
joined into a request, and hashed like a logged one.

Events often omit a field, such as the salt. That field is unknown, not absent: to treat it as
absent would make the event collide with the very request that caused it. So for such a record:

1. If a logged request has its key, and agrees with the fields that it shows, it adds nothing.
2. If a logged scope reproduces its chain's first key, the chain is hashed with that scope's values.
3. If a logged request has its tokens, and agrees with the fields that it shows, it adds nothing.
4. Otherwise it is hashed as it is.

After 2 and 4 the field stays marked unknown, so a migration never carries an entry that only such
records claim.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain, islice, product

import numpy as np

from kvaudit.audit.blocks import Blocks, BlocksBuilder, Scopes, distinct_pairs
from kvaudit.audit.claims import owners
from kvaudit.audit.observed import match_keys
from kvaudit.core.columns import NONE, Ids, Mask, Words, key_bytes, marked
from kvaudit.core.numbering import fingerprints
from kvaudit.core.records import Records
from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope

BLOCKS_PER_BATCH = 1 << 16
MAX_GUESSES = 256
"""How many logged scopes are tried on a chain that has unknown fields."""


def add_records(builder: BlocksBuilder, records: Records, logged: Blocks) -> Ids:
    """Adds the records' blocks. Returns each record's row, or NONE if it added no block."""
    logged_scope = _explaining_scopes(builder, records, logged)
    unexplained = logged_scope == NONE
    for number, row in zip(*np.unique(records.scope, return_index=True), strict=True):
        scope = records.scopes[number]
        if not scope.unknown or next(logged.scopes.agreeing(scope), None) is None:
            builder.see(scope, records.location(row))

    guesser = _ScopeGuesser(builder, records, logged, logged_scope)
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
            lookahead = max(lengths[path[0]] - size, 0)  # a first record includes these tokens
            depth = (np.cumsum(lengths[on_path]) - lookahead - 1) // size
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
    """For each record with unknown fields, a logged scope that has its key and agrees, or NONE."""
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

    # If the key's owner does not agree, another scope with the same key may.
    rows = rows[explaining[rows] == NONE]
    scopes_by_key = _scopes_by_key(logged, marked(key[rows], logged.key_count))
    for row in rows.tolist():
        shown, values = records.scopes[records.scope[row]], logged.scopes.values
        agreeing = (each for each in scopes_by_key[key[row]] if shown.agrees_with(values[each]))
        explaining[row] = next(agreeing, NONE)
    return explaining


def _scopes_by_key(logged: Blocks, wanted: Mask) -> dict[int, list[int]]:
    """The first few scopes that claim each wanted key."""
    found: dict[int, list[int]] = defaultdict(list)
    for claimed in logged.keys.values():
        rows = wanted[claimed]
        for key, scope in distinct_pairs(claimed[rows], logged.scope[rows])[0]:
            if len(found[key]) < MAX_GUESSES:
                found[key].append(scope)
    return found


class _ScopeGuesser:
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
        self._rows_with = lru_cache(1 << 12)(self._find_rows)  # every tenant may have one prompt

    def complete(self, request: Request, first: int) -> Request | None:
        """The chain with guessed values, if any fit. `first` is the row of its first record.

        Returns None if no guess fits and the log already has these tokens.
        """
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

    def _find_rows(self, content: np.uint64) -> tuple[np.ndarray, Scopes]:
        """The logged rows with this content, and the scope of each."""
        order, contents = self._by_content
        rows = order[contents.searchsorted(content) : contents.searchsorted(content, "right")]
        return rows, Scopes([self._scopes[each] for each in self._logged.scope[rows].tolist()], ())

    def _is_logged(self, request: Request) -> bool:
        """Whether the log has the chain's last full block, in a scope that agrees with it."""
        scheme, size = self._hasher.schemes[0], self._hasher.block_size
        content = self._hasher.contents.last(
            request.head(max(len(request.tokens) - scheme.reach, 0))
        )
        if content is None:
            return not any(scheme.short_blocks for scheme in self._hasher.schemes)
        rows, scopes = self._rows_with(content)
        for number in scopes.agreeing(request.scope):
            row, scope = rows[number], scopes.values[number]
            if not scheme.reach:
                return True
            # Equal blocks can still differ in their lookahead tokens, which only the key covers.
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
        others = (self._scopes[each] for each in self._logged.scopes.agreeing(shown))
        agreeing = islice(chain(filter(shown.agrees_with, likely), others), MAX_GUESSES)
        # The guessed fields stay marked as unknown.
        guesses = [*(Scope(scope.fields, shown.unknown) for scope in agreeing), shown]
        recorded, size = self._records.keys[first].tobytes(), self._hasher.block_size
        head = request.head(int(self._records.bounds[first + 1] - self._records.bounds[first]))
        # Newest first: an older scheme may leave the unknown field out, and then any guess fits.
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
