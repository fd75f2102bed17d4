"""Who claims each key, and which keys rest on a contested one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kvaudit.audit.blocks import Blocks
from kvaudit.core.columns import NONE, Ids, Mask, Table, at_or_below, marked, of_parent
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope

CERTAIN = ("weight_version", "prompt_embeds", "input_embeds")
"""Two values of one of these mean two different pages. Two names may be of one model."""


@dataclass(frozen=True, eq=False)
class Claims:
    """Columns over keys. Each has a spare last row, which is what NONE indexes."""

    owner: Ids
    """A block that claims the key: by preference fully known, of the newest scheme, the first."""
    shared: Mask


def claims(blocks: Blocks, schemes: Sequence[Scheme]) -> Claims:
    """The claims that the blocks make under any of the schemes, which come oldest first."""
    owner = owners(blocks, schemes)
    shared = np.zeros(len(owner), np.bool_)
    for scheme in schemes:
        shared[blocks.keys[scheme][rivals(blocks, scheme, owner)]] = True
    return Claims(owner, shared)


def owners(blocks: Blocks, schemes: Sequence[Scheme]) -> Ids:
    owner = np.full(blocks.key_count + 1, NONE, np.int32)
    partial = blocks.scopes.partial[blocks.scope]
    for chosen in (partial, ~partial):
        rows = np.flatnonzero(chosen).astype(np.int32)[::-1]
        for scheme in schemes:
            owner[blocks.keys[scheme][rows]] = rows
    owner[NONE] = NONE
    return owner


def rivals(blocks: Blocks, scheme: Scheme, owner: Ids) -> np.ndarray:
    """The rows whose key under the scheme is owned by another block."""
    held_by = owner[blocks.keys[scheme]]
    rows = np.flatnonzero((held_by != np.arange(len(blocks), dtype=np.int32)) & (held_by != NONE))
    others = held_by[rows]
    other_content = blocks.content[rows] != blocks.content[others]
    contested: np.ndarray = rows[
        other_content | blocks.scopes.differ(blocks.scope[rows], blocks.scope[others])
    ]
    return contested


def conflicts(blocks: Blocks, schemes: Sequence[Scheme], field: str) -> Mask:
    """The keys that are claimed by two requests which differ in a field of their `Producer`."""
    found = np.zeros(blocks.key_count + 1, np.bool_)
    values: Table[str | None] = Table()
    # A line without embeddings has none. One without a model or a version just does not say.
    by_producer = [
        values.id(value) if value is not None or field.endswith("_embeds") else NONE
        for value in (getattr(producer, field) for producer in blocks.producers)
    ]
    if len(values.values) < 2:
        return found
    value = np.array(by_producer, np.int32)[blocks.producer()]
    value[blocks.recorded] = NONE  # records do not show embeddings
    value, claims = value[value != NONE], [blocks.keys[s][value != NONE] for s in schemes]
    some_value = np.zeros(len(found), np.int32)
    for keys in claims:
        some_value[keys] = value
    for keys in claims:
        found[keys[some_value[keys] != value]] = True
    found[NONE] = False
    return found


def descendants(
    blocks: Blocks, schemes: Sequence[Scheme], keys: Mask, *, shared_roots: bool = False
) -> Mask:
    """The keys that have one of `keys` as an ancestor, under their own scheme.

    With `shared_roots`, a partial-reuse root that two namespaces share counts as such an ancestor.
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
    for scope in scopes:
        try:
            yield scheme.reuse_root(scope)
        except ValueError:
            yield None
