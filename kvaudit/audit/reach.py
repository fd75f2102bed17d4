"""Finds the keys that `invalidate` must remove with a selection, because they may hold its KV."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

import numpy as np

from kvaudit.audit.claims import Claims, descendants, reuse_roots
from kvaudit.audit.statuses import Facts, Judgement
from kvaudit.core.columns import NONE, Mask, at_or_below, marked
from kvaudit.core.entries import Status
from kvaudit.core.scheme import Scheme


def may_have_copied(
    facts: Facts, judgement: Judgement, schemes: Sequence[Scheme], scopes: Mask
) -> Mask:
    """The keys of first blocks that may hold KV which partial reuse copied from these scopes.

    Those are the blocks under the same root. A deeper block can copy only from a sibling. Siblings
    have the same parent, so both are removed as its descendants.
    """
    blocks = facts.blocks
    keys = np.zeros(blocks.key_count + 1, np.bool_)
    for scheme in schemes:
        roots = list(reuse_roots(scheme, blocks.scopes.values))
        if theirs := set(compress(roots, scopes)) - {None}:
            on_root = np.array([root in theirs for root in roots], np.bool_)[blocks.scope]
            keys |= blocks.keys_of([scheme], on_root & (blocks.parent == NONE))
    return keys & _may_be_copies(facts, judgement)


def reaching(facts: Facts, judgement: Judgement, schemes: Sequence[Scheme]) -> Mask:
    """The scopes whose KV may be in an entry, by their own blocks or by `may_have_copied`."""
    blocks = facts.blocks
    stored = marked(facts.key, blocks.key_count)
    found = marked(blocks.scope[blocks.rows_claiming(schemes, stored)], len(blocks.scopes))[:-1]
    for group in [group for group in facts.unsettled if found[group].any()]:
        found[group] = True
    stored &= _may_be_copies(facts, judgement)
    for scheme in schemes:
        roots = list(reuse_roots(scheme, blocks.scopes.values))
        firsts = blocks.scope[stored[blocks.keys[scheme]] & (blocks.parent == NONE)]
        theirs = {roots[scope] for scope in firsts.tolist()} - {None}
        found |= np.array([root in theirs for root in roots], np.bool_)
    return found


def _may_be_copies(facts: Facts, judgement: Judgement) -> Mask | bool:
    if facts.records_writers:  # a page that did copy from another namespace is marked foreign
        return marked(facts.key[judgement.status == Status.TAINTED], facts.blocks.key_count)
    return True


def may_be_claimed(
    facts: Facts, claims: Claims, schemes: Sequence[Scheme], scopes: Mask, *, by_events: bool
) -> Mask:
    """The keys that these scopes may have written: those that they own, or share with others.

    `by_events` adds the keys that events show to be shared with a namespace which they do not name.
    """
    rows = scopes[facts.blocks.scope]
    keys: Mask = np.append(rows, False)[claims.owner]
    keys |= facts.blocks.keys_of(schemes, rows) & claims.shared
    for stream in facts.streams if by_events else ():
        keys |= marked(stream.key[stream.observed.shared], facts.blocks.key_count) & ~claims.shared
    return keys


def with_descendants(facts: Facts, schemes: Sequence[Scheme], keys: Mask) -> Mask:
    """The keys and all their descendants.

    It repeats until nothing is added: a descendant's key can also be the key of another block,
    which has descendants of its own.
    """
    while True:
        grown = keys | descendants(facts.blocks, schemes, keys)
        for observed, key in facts.recorded:
            reached = at_or_below(observed.records.parent, grown[key])
            grown |= marked(key[reached], facts.blocks.key_count)
        if np.array_equal(grown, keys):
            return keys
        keys = grown
