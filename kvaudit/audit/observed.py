"""What events and index lines show without any scheme: foreign prefixes and contradictions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvaudit.audit.blocks import Blocks, Scopes
from kvaudit.core.columns import NONE, Ids, Mask, Words, at_or_below, marked
from kvaudit.core.findings import Finding
from kvaudit.core.numbering import Numbering, fingerprints
from kvaudit.core.records import Contradiction, EventStream, Records
from kvaudit.core.request import Location
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope, Value

_MOST_LOCATIONS = 200
_FAULTS = {
    Contradiction.TOKEN_COUNT: (
        "token-count",
        "A store event has more or fewer tokens than its blocks hold.",
    ),
    Contradiction.TWO_PARENTS: (
        "two-parents",
        "One hash is announced with two parents, or as its own parent.",
    ),
    Contradiction.TWO_CONTENTS: ("two-contents", "One hash is announced with two lists of tokens."),
}
"""By kind of contradiction: its `Finding.cause`, and its message."""


@dataclass(frozen=True, eq=False)
class Observed:
    """Columns over records."""

    records: Records
    prints: Words
    whole: Mask
    """The chain can be followed to a first block."""
    crossed: Mask
    """The parent is another namespace's."""
    twin: Ids
    """An earlier record with the same key that is another block, or NONE."""
    shared: Mask
    """Two blocks claim the key: a twin, a crossed record's chain, or two events that disagree."""

    @property
    def on_foreign_chain(self) -> Mask:
        return at_or_below(self.records.parent, self.crossed)


def observe(records: Records, restated: Ids | None = None) -> Observed:
    """`restated` gives twins that their scopes do not show, as in `EventStream`."""
    scopes = Scopes(records.scopes, ())
    parent = records.parent
    prints = fingerprints(records.keys, records.keys.shape[1])
    crossed = (parent >= 0) & scopes.differ(records.scope, records.scope[parent.clip(0)])

    key = Numbering().number(prints)
    first = np.unique(key, return_index=True)[1].astype(np.int32)[key]
    twin = np.where(scopes.differ(records.scope, records.scope[first]), first, NONE)
    if restated is not None:
        twin = np.where(twin == NONE, restated, twin)
    contested = _with_ancestors(parent, parent[crossed]) | (twin != NONE)
    if records.disputed is not None:
        contested |= records.disputed
    return Observed(
        records,
        prints,
        whole=records.whole,
        crossed=crossed,
        twin=twin,
        shared=np.isin(key, key[contested]),
    )


def _with_ancestors(parent: Ids, rows: Ids) -> Mask:
    found = np.zeros(len(parent), np.bool_)
    for row in np.unique(rows).tolist():
        while row >= 0 and not found[row]:
            found[row] = True
            row = parent[row]
    return found


def with_logged_paths(records: Records, logged: Iterable[Scope]) -> Records:
    """Gives an adapter the path that the log has for its name and id, so a reload is no stranger.

    This is for telling records apart alone: the log may lack another adapter that had both.
    """
    paths: dict[tuple[Value | None, ...], set[Value | None]] = defaultdict(set)
    for scope in logged:
        paths[scope.get("lora_name"), scope.get("lora_id")].add(scope.shown("lora_path"))

    def located(scope: Scope) -> Scope:
        name = scope.shown("lora_name")
        path, *others = paths.get((name, scope.shown("lora_id"))) or {None}
        if name is None or path is None or others or "lora_path" not in scope.unknown:
            return scope
        return Scope((*scope.fields, ("lora_path", path)), scope.unknown - {"lora_path"})

    return replace(records, scopes=list(map(located, records.scopes)))


def match_keys(records: Records, keys: Numbering) -> Ids:
    """The known key that each record names, or NONE. A short hash is either end of its key."""
    prints = fingerprints(records.keys, records.keys.shape[1])
    numbers = keys.find(prints)
    if records.keys.shape[1] > 8 or not len(keys):
        return numbers
    for end in keys.values.T[:2]:
        unmatched = np.flatnonzero(numbers == NONE)
        if len(unmatched):
            short = prints[unmatched, 0]
            order = np.argsort(end)
            nearest = order[np.searchsorted(end[order], short).clip(max=len(end) - 1)]
            numbers[unmatched] = np.where(end[nearest] == short, nearest, NONE)
    return numbers


def disputed_claims(
    records: Records, row: Ids | None, blocks: Blocks, schemes: Iterable[Scheme]
) -> Mask:
    """The keys that disputed records and their descendants claim. `row` is each record's block.

    A store's keys may differ from the event hashes, so marking the hashes is not enough.
    """
    keys = np.zeros(blocks.key_count + 1, np.bool_)
    if records.disputed is not None and row is not None:
        rows = row[at_or_below(records.parent, records.disputed) & (row != NONE)]
        for scheme in schemes:
            keys |= marked(blocks.keys[scheme][rows], blocks.key_count)
    return keys


def mismatch_findings(streams: Sequence[EventStream]) -> Iterator[Finding]:
    """One for each kind of contradiction, located at the later events."""
    for kind, (cause, fault) in _FAULTS.items():
        found = [(s.records.file, m) for s in streams for m in s.mismatches if m.kind is kind]
        if found:
            places = sorted({Location(file, mismatch.line) for file, mismatch in found})
            keys = {key for _, mismatch in found for key in mismatch.keys}
            message = f"{fault} kvaudit does not trust what the stream says about these blocks."
            locations = tuple(places[:_MOST_LOCATIONS])
            yield Finding(
                "event-mismatch", None, message, locations, entries=len(keys), cause=cause
            )
