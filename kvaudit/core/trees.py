"""Questions about a forest that is given as a column of parents. A negative parent is none."""

from __future__ import annotations

import numpy as np

from kvaudit.core.columns import NONE, Ids, Mask


def at_or_below(parent: Ids, marked: Mask) -> Mask:
    """The rows that are marked or have a marked ancestor. Cycles are tolerated."""
    if not marked.any():
        return marked.copy()
    # Most rows follow their parent directly. Settle each such run at once, then join the runs.
    rows = np.arange(len(parent), dtype=np.int32)
    is_start = parent != rows - 1
    is_start[0] = True
    starts = np.flatnonzero(is_start).astype(np.int32)
    run = np.cumsum(is_start, dtype=np.int32) - 1
    last_marked = np.maximum.accumulate(np.where(marked, rows, NONE))
    within_run = last_marked >= starts[run]

    above = parent[starts]
    inherited = (above >= 0) & within_run[above.clip(0)]
    up = np.where(above >= 0, run[above.clip(0)], NONE)
    for _ in range(len(starts).bit_length()):
        open_runs = np.flatnonzero((up >= 0) & ~inherited)
        inherited[open_runs] = inherited[up[open_runs]]
        up[open_runs] = up[up[open_runs]]
    reached: Mask = within_run | inherited[run]
    return reached


def of_parent(parent: Ids, marked: Mask) -> Mask:
    """The rows whose parent is marked."""
    found: Mask = (parent >= 0) & marked[parent.clip(0)]
    return found


def below(parent: Ids, marked: Mask) -> Mask:
    """The rows that have a marked ancestor."""
    return at_or_below(parent, of_parent(parent, marked))


def tops(parent: Ids) -> Ids:
    """For each row, its first ancestor: itself, if it has no parent."""
    top = np.where(parent < 0, np.arange(len(parent), dtype=np.int32), parent)
    for _ in range(len(parent).bit_length()):
        if np.array_equal(higher := top[top], top):
            break
        top = higher
    return top


def subtree_sums(parent: Ids, counts: np.ndarray) -> np.ndarray:
    """For each row, its count and those of all its descendants. Each pass doubles the reach."""
    sums, up = counts.astype(np.int64), parent.copy()
    for _ in range(len(parent).bit_length()):
        if not len(rows := np.flatnonzero(up >= 0)):
            break
        sums += np.bincount(up[rows], sums[rows], len(sums)).astype(np.int64)
        up[rows] = up[up[rows]]
    return sums
