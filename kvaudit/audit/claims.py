"""Finds the keys that two different blocks claim, and the keys that descend from given ones.

A block claims its key under every scheme that may have written the cache, because a store can hold
entries of several releases. Two rows are different blocks if their prefixes or their namespaces
differ. To find them without sorting, one row is picked as each key's owner, and every other row
with that key is compared with the owner.

Masks and columns over keys have one extra row at the end, so that they can be indexed with NONE.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kvaudit.audit.blocks import Blocks
from kvaudit.core.columns import NONE, Ids, Mask, Table, at_or_below, marked, of_parent, slices
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope

KV_CHANGING_FIELDS = ("weight_version", "prompt_embeds", "input_embeds")
"""Fields of `Producer` where two values always mean different KV.

`model` is not one of them, because one model can have two names.
"""


@dataclass(frozen=True, eq=False)
class Claims:
    """Columns over keys."""

    owner: Ids
    """The row of one block that claims the key, or NONE. See `owners`."""
    shared: Mask
    """Whether two different blocks claim the key."""


def claims(blocks: Blocks, schemes: Sequence[Scheme]) -> Claims:
    """What the blocks claim under any of the schemes, which come oldest first."""
    owner = owners(blocks, schemes)
    shared = np.zeros(len(owner), np.bool_)
    for scheme in schemes:
        shared[blocks.keys[scheme][colliding_rows(blocks, scheme, owner)]] = True
    return Claims(owner, shared)


def owners(blocks: Blocks, schemes: Sequence[Scheme]) -> Ids:
    """For each key, one row that claims it. This does not say who wrote the entry.

    It prefers rows without unknown fields, then the newest scheme, then the earliest row.
    """
    owner = np.full(blocks.key_count + 1, NONE, np.int32)
    partial = blocks.scopes.partial[blocks.scope]
    for chosen in (partial, ~partial):  # the last assignment to a key wins
        for scheme in schemes if chosen.any() else ():
            for part in reversed(slices(len(blocks))):
                rows = part.start + np.flatnonzero(chosen[part])[::-1]
                owner[blocks.keys[scheme][rows]] = rows
    owner[NONE] = NONE
    return owner


def colliding_rows(blocks: Blocks, scheme: Scheme, owner: Ids) -> np.ndarray:
    """The rows whose key under the scheme has a different block as its owner."""
    owner_row = owner[blocks.keys[scheme]]
    rows = np.flatnonzero(
        (owner_row != np.arange(len(blocks), dtype=np.int32)) & (owner_row != NONE)
    )
    others = owner_row[rows]
    other_content = blocks.content[rows] != blocks.content[others]
    colliding: np.ndarray = rows[
        other_content | blocks.scopes.differ(blocks.scope[rows], blocks.scope[others])
    ]
    return colliding


def keys_with_two_values(blocks: Blocks, schemes: Sequence[Scheme], field: str) -> Mask:
    """The keys that are claimed by requests with different values in a field of `Producer`."""
    found = np.zeros(blocks.key_count + 1, np.bool_)
    values: Table[str | None] = Table()
    # A log line without embeddings had none, which is a value. A missing model or version is not.
    by_producer = [
        values.id(value) if value is not None or field.endswith("_embeds") else NONE
        for value in (getattr(producer, field) for producer in blocks.producers)
    ]
    if len(values.values) < 2:
        return found
    value = np.array(by_producer, np.int32)[blocks.producer()]
    value[blocks.recorded] = NONE  # events and indexes do not show embeddings
    value, claimed = value[value != NONE], [blocks.keys[s][value != NONE] for s in schemes]
    some_value = np.zeros(len(found), np.int32)
    for keys in claimed:
        some_value[keys] = value
    for keys in claimed:
        found[keys[some_value[keys] != value]] = True
    found[NONE] = False
    return found


def descendants(
    blocks: Blocks, schemes: Sequence[Scheme], keys: Mask, *, shared_roots: bool = False
) -> Mask:
    """The keys that have one of `keys` as an ancestor. Each scheme's chains are followed apart.

    With `shared_roots`, it adds all keys under a partial-reuse root that two namespaces share,
    because the engine copies KV between the first blocks under one root.
    """
    found = np.zeros(blocks.key_count + 1, np.bool_)
    on_shared_root = _scopes_on_shared_roots(blocks, schemes) if shared_roots else {}
    for scheme in schemes:
        claimed = blocks.keys[scheme]
        children = of_parent(blocks.parent, keys[claimed])
        if scheme in on_shared_root:
            children |= on_shared_root[scheme][blocks.scope]
        found |= marked(claimed[at_or_below(blocks.parent, children)], blocks.key_count)
    return found


def _scopes_on_shared_roots(blocks: Blocks, schemes: Sequence[Scheme]) -> dict[Scheme, Mask]:
    """For each scheme, the scopes whose partial-reuse root is also another namespace's."""
    scopes = blocks.scopes
    roots = {scheme: list(reuse_roots(scheme, scopes.values)) for scheme in schemes}
    first: dict[bytes, Scope] = {}
    shared = set()
    for number in np.argsort(scopes.partial, kind="stable").tolist():
        scope = scopes.values[number]
        for root in filter(None, (column[number] for column in roots.values())):
            if not scopes.agree(scope, first.setdefault(root, scope)):
                shared.add(root)
    return {
        scheme: np.array([root in shared for root in column], np.bool_)
        for scheme, column in roots.items()
        if shared
    }


def reuse_roots(scheme: Scheme, scopes: Iterable[Scope]) -> Iterable[bytes | None]:
    """Each scope's `Scheme.reuse_root`, or None if the scheme refuses the scope."""
    for scope in scopes:
        try:
            yield scheme.reuse_root(scope)
        except ValueError:
            yield None
