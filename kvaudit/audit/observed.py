"""Finds the collisions that events and index lines show directly, without recomputing any key.

Records state their own key, parent and scope. They show that a key is shared in three ways:

- A block was stored on top of another namespace's block. The writer then had cache hits on that
  parent and on all its ancestors, so those keys are shared.
- Two records have the same key and are different blocks.
- An event stream contradicts itself about a hash.

This works even if no scheme fits, for example when the engine drew a random root.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvaudit.audit.blocks import Blocks, Scopes
from kvaudit.core.columns import NONE, Ids, Mask, Words, at_or_below, marked
from kvaudit.core.findings import MAX_LOCATIONS, Finding
from kvaudit.core.numbering import Numbering, fingerprints, first_uses
from kvaudit.core.records import Contradiction, EventStream, Records
from kvaudit.core.request import Location
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope, Value

_MISMATCHES = {
    Contradiction.TOKEN_COUNT: (
        "token-count",
        "A store event's token count does not match its number of blocks.",
    ),
    Contradiction.TWO_PARENTS: (
        "two-parents",
        "The events give one block hash two parents, or make it its own parent.",
    ),
    Contradiction.TWO_CONTENTS: (
        "two-contents",
        "The events give one block hash two different lists of tokens.",
    ),
}
"""By kind of contradiction: its `Finding.cause`, and its message."""


@dataclass(frozen=True, eq=False)
class Observed:
    """What the records of one file show. Each column has a row for each record."""

    records: Records
    fingerprints: Words
    whole: Mask
    """Whether its chain can be followed back to a first block."""
    has_foreign_parent: Mask
    """Whether its parent belongs to another namespace."""
    collides_with: Ids
    """An earlier record that has the same key and is a different block, or NONE."""
    shared: Mask
    """Whether the records show that its key is shared, in any of the three ways."""

    @property
    def on_foreign_chain(self) -> Mask:
        """The records that have a block of another namespace anywhere in their prefix."""
        return at_or_below(self.records.parent, self.has_foreign_parent)


def observe(records: Records, restated: Ids | None = None) -> Observed:
    """`restated` is `EventStream.restated`: collisions that the records' scopes do not show."""
    scopes = Scopes(records.scopes, ())
    parent = records.parent
    words = fingerprints(records.keys, records.keys.shape[1])
    has_foreign_parent = (parent >= 0) & scopes.differ(records.scope, records.scope[parent.clip(0)])

    numbering = Numbering()
    numbering.reserve(len(words))
    key = numbering.number(words)
    first = first_uses(key).astype(np.int32)[key]
    collides_with = np.where(scopes.differ(records.scope, records.scope[first]), first, NONE)
    if restated is not None:
        collides_with = np.where(collides_with == NONE, restated, collides_with)
    is_shared = _with_ancestors(parent, parent[has_foreign_parent]) | (collides_with != NONE)
    if records.disputed is not None:
        is_shared |= records.disputed
    return Observed(
        records,
        words,
        whole=records.whole,
        has_foreign_parent=has_foreign_parent,
        collides_with=collides_with,
        shared=marked(key[is_shared], len(numbering))[key],
    )


def _with_ancestors(parent: Ids, rows: Ids) -> Mask:
    found = np.zeros(len(parent), np.bool_)
    for row in np.unique(rows).tolist():
        while row >= 0 and not found[row]:
            found[row] = True
            row = parent[row]
    return found


def with_logged_paths(records: Records, logged: Iterable[Scope]) -> Records:
    """Gives each adapter the path that the log has for its name and id.

    An adapter that was reloaded under a new id then counts as the same adapter. Use the result only
    to compare records with each other: the log may lack another adapter with that name and id.
    """
    paths: dict[tuple[Value | None, ...], set[Value | None]] = defaultdict(set)
    for scope in logged:
        paths[scope.get("lora_name"), scope.get("lora_id")].add(scope.shown("lora_path"))

    def with_path(scope: Scope) -> Scope:
        name = scope.shown("lora_name")
        path, *others = paths.get((name, scope.shown("lora_id"))) or {None}
        if name is None or path is None or others or "lora_path" not in scope.unknown:
            return scope
        return Scope((*scope.fields, ("lora_path", path)), scope.unknown - {"lora_path"})

    return replace(records, scopes=list(map(with_path, records.scopes)))


def match_keys(records: Records, keys: Numbering) -> Ids:
    """The number of each record's key, or NONE. A 64-bit hash may match either end of a key."""
    words = fingerprints(records.keys, records.keys.shape[1])
    numbers = keys.find(words)
    if records.keys.shape[1] > 8 or not len(keys):
        return numbers
    for end in keys.values.T[:2]:
        unmatched = np.flatnonzero(numbers == NONE)
        if len(unmatched):
            short = words[unmatched, 0]
            order = np.argsort(end)
            nearest = order[np.searchsorted(end[order], short).clip(max=len(end) - 1)]
            numbers[unmatched] = np.where(end[nearest] == short, nearest, NONE)
    return numbers


def disputed_claims(
    records: Records, row: Ids | None, blocks: Blocks, schemes: Iterable[Scheme]
) -> Mask:
    """The keys of the blocks that a stream contradicts itself about, and of their descendants.

    `row` is each record's row in `blocks`. A store's keys may differ from the event hashes, so
    it is not enough to mark those hashes.
    """
    if records.disputed is None or row is None:
        return np.zeros(blocks.key_count + 1, np.bool_)
    rows = row[at_or_below(records.parent, records.disputed) & (row != NONE)]
    return blocks.keys_of(schemes, rows)


def mismatch_findings(streams: Sequence[EventStream]) -> Iterator[Finding]:
    """An `event-mismatch` for each kind of contradiction. It points at the later of two events."""
    for kind, (cause, fault) in _MISMATCHES.items():
        found = [(s.records.file, m) for s in streams for m in s.mismatches if m.kind is kind]
        if found:
            places = sorted({Location(file, mismatch.line) for file, mismatch in found})
            keys = {key for _, mismatch in found for key in mismatch.keys}
            message = f"{fault} kvaudit does not trust what the stream says about these blocks."
            locations = tuple(places[:MAX_LOCATIONS])
            yield Finding(
                "event-mismatch", None, message, locations, entries=len(keys), cause=cause
            )
