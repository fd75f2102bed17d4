"""The prefix forest of a cache's keys, with each run of like blocks as one node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvaudit.audit.keys import marked
from kvaudit.audit.scopes import Scopes
from kvaudit.audit.statuses import Facts
from kvaudit.core.columns import NONE, Ids, Mask
from kvaudit.core.entries import UNSAFE, Codes
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.core.trees import subtree_sums, tops


@dataclass(frozen=True, eq=False)
class Rows:
    """Blocks or records. Those that have one key become one block of the forest."""

    parent: Ids
    key: Ids
    scope: Ids
    scopes: Scopes

    @classmethod
    def of(cls, facts: Facts, status: Codes, schemes: Sequence[Scheme]) -> Rows:
        """`schemes` explain the entries. Without any, only what was recorded can place them."""
        blocks = facts.blocks
        if facts.records_writers or not schemes:
            observed, key = facts.recorded[-1]
            records, key = observed.records, np.where(observed.whole, key, NONE)
            return cls(records.parent, key, records.scope, Scopes(records.scopes, ()))
        # A store may hold several generations. One tree can show the keys of one.
        unsafe = marked(facts.key[np.isin(status, UNSAFE)], blocks.key_count)
        scheme = max(schemes, key=lambda each: np.count_nonzero(unsafe[blocks.keys[each]]))
        return cls(blocks.parent, blocks.keys[scheme], blocks.scope, blocks.scopes)

    def claimants(self, key: int) -> list[Scope]:
        """One scope for each namespace that has a row with this key."""
        scope = self.scope[self.key == key]
        firsts = np.unique(self.scopes.namespace[scope], return_index=True)[1]
        return [self.scopes.values[each] for each in scope[firsts].tolist()]


@dataclass(frozen=True, eq=False)
class Runs:
    """Columns over runs. A run ends at a fork, and where the status or the owners change."""

    parent: Ids
    key: Ids
    """Of the first block."""
    status: Codes
    """NONE where nothing is stored."""
    contested: Mask
    blocks: np.ndarray
    entries: np.ndarray

    @classmethod
    def of(cls, rows: Rows, facts: Facts, entry_status: Codes) -> Runs:
        keys = facts.blocks.key_count + 1
        numbers = np.arange(len(rows.key), dtype=np.int32)
        first = np.full(keys, NONE, np.int32)
        first[rows.key[::-1]] = numbers[::-1]
        is_first = (first[rows.key] == numbers) & (rows.key != NONE)
        key, above = rows.key[is_first], rows.parent[is_first]

        block_of_key = np.full(keys, NONE, np.int32)
        block_of_key[key] = numbers[: len(key)]
        parent = np.where(above < 0, NONE, block_of_key[rows.key[above.clip(0)]])
        status_of_key = np.full(keys, NONE, np.int8)
        status_of_key[facts.key] = entry_status
        status = status_of_key[key]

        namespace = rows.scopes.namespace[rows.scope]
        owner = namespace[is_first]
        later = rows.key[~is_first & (rows.key != NONE) & (namespace != namespace[first[rows.key]])]
        rivals = np.bincount(block_of_key[later], minlength=len(key))

        children = np.bincount(parent + 1, minlength=len(key) + 1)[parent + 1]
        is_start = (parent == NONE) | (children > 1)
        for column in (status, owner, rivals):
            is_start |= column != column[parent]
        starts = np.flatnonzero(is_start)
        run = (np.cumsum(is_start, dtype=np.int32) - 1)[tops(np.where(is_start, NONE, parent))]
        stored = block_of_key[facts.key]
        return cls(
            parent=np.append(run, np.int32(NONE))[parent[starts]],
            key=key[starts],
            status=status[starts],
            contested=rivals[starts] > 0,
            blocks=np.bincount(run, minlength=len(starts)),
            entries=np.bincount(run[stored[stored != NONE]], minlength=len(starts)),
        )

    @cached_property
    def is_unsafe(self) -> Mask:
        return np.isin(self.status, UNSAFE)

    @cached_property
    def entries_below(self) -> np.ndarray:
        """The run's own too."""
        return subtree_sums(self.parent, self.entries)

    @cached_property
    def unsafe_below(self) -> np.ndarray:
        return subtree_sums(self.parent, self.entries * self.is_unsafe)
