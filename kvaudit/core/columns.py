"""Column types, and walks over a column of parents. No entry of a cache is a Python object."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Ids = NDArray[np.int32]
Words = NDArray[np.uint64]
KeyBytes = NDArray[np.uint8]
"""One key a row, from column 0. Rows are as wide as the widest key, and padded with zeros."""

NONE = -1
"""In a column of ids: no parent, no key, no row."""

T = TypeVar("T", bound=Hashable)
Number = TypeVar("Number", bound=np.generic)


def key_bytes(keys: Iterable[bytes], width: int) -> KeyBytes:
    return np.frombuffer(b"".join(key.ljust(width, b"\0") for key in keys), np.uint8).reshape(
        -1, width
    )


class Table(Generic[T]):
    """Distinct values, numbered in the order met, so that a column can hold their ids."""

    def __init__(self) -> None:
        self.values: list[T] = []
        self._ids: dict[T, int] = {}

    def id(self, value: T) -> int:
        number = self._ids.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def ids(self, values: Iterable[T]) -> Ids:
        return np.fromiter(map(self.id, values), np.int32)


class Column(Generic[Number]):
    """An array that grows at its end."""

    def __init__(self, dtype: type[Number], *row_shape: int) -> None:
        self._data: NDArray[Number] = np.empty((1024, *row_shape), dtype)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def values(self) -> NDArray[Number]:
        return self._data[: self._length]

    def extend(self, rows: NDArray[Any]) -> None:
        end = self._length + len(rows)
        self.reserve(end)
        self._data[self._length : end] = rows
        self._length = end

    def reserve(self, length: int) -> None:
        if length > len(self._data):
            # Pages that are never written cost no memory, so spare room is free.
            grown = np.empty((3 * length, *self._data.shape[1:]), self._data.dtype)
            grown[: self._length] = self.values
            self._data = grown

    def truncate(self, length: int) -> None:
        self._length = length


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


def marked(numbers: Ids, count: int) -> Mask:
    """A column over keys, with a spare last row so that indexing it with NONE gives False."""
    column = np.zeros(count + 1, np.bool_)
    column[numbers] = True
    column[NONE] = False
    return column
