"""What records show by themselves, with no scheme: who was stored on top of whom."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kvaudit.audit.keys import Numbering, fingerprints
from kvaudit.audit.scopes import Scopes
from kvaudit.core.columns import NONE, Ids, Mask, Words
from kvaudit.core.records import Records
from kvaudit.core.trees import at_or_below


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
    """Two blocks claim the key: a twin does, or a crossed record does for its whole chain."""

    @property
    def on_foreign_chain(self) -> Mask:
        return at_or_below(self.records.parent, self.crossed)


def observe(records: Records) -> Observed:
    scopes = Scopes(records.scopes, ())
    parent = records.parent
    prints = fingerprints(records.keys, records.keys.shape[1])
    crossed = (parent >= 0) & scopes.differ(records.scope, records.scope[parent.clip(0)])

    key = Numbering().number(prints)
    first = np.unique(key, return_index=True)[1].astype(np.int32)[key]
    is_twin = scopes.differ(records.scope, records.scope[first])
    contested = _with_ancestors(parent, parent[crossed]) | is_twin
    return Observed(
        records,
        prints,
        whole=at_or_below(parent, parent == NONE),
        crossed=crossed,
        twin=np.where(is_twin, first, NONE),
        shared=np.isin(key, key[contested]),
    )


def _with_ancestors(parent: Ids, rows: Ids) -> Mask:
    found = np.zeros(len(parent), np.bool_)
    for row in np.unique(rows).tolist():
        while row >= 0 and not found[row]:
            found[row] = True
            row = parent[row]
    return found


def match_keys(observed: Observed, keys: Numbering) -> Ids:
    """The known key that each record names, or NONE. A short hash is either end of its key."""
    numbers = keys.find(observed.prints)
    if observed.records.keys.shape[1] > 8 or not len(keys):
        return numbers
    for end in keys.values.T[:2]:
        unmatched = np.flatnonzero(numbers == NONE)
        if len(unmatched):
            short = observed.prints[unmatched, 0]
            order = np.argsort(end)
            nearest = order[np.searchsorted(end[order], short).clip(max=len(end) - 1)]
            numbers[unmatched] = np.where(end[nearest] == short, nearest, NONE)
    return numbers
