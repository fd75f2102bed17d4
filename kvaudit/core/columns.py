"""NumPy column types, and operations on trees that are stored as a column of parent rows.

A cache can hold ten million entries, so the audit keeps an array for each attribute, and never a
Python object for each entry.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Ids = NDArray[np.int32]
Words = NDArray[np.uint64]
KeyBytes = NDArray[np.uint8]
"""One key in each row, left-aligned and padded with zeros to the width of the widest."""

NONE = -1
"""In a column of ids: no parent, no key, no row."""

_SLICE_ROWS = 1 << 15

T = TypeVar("T", bound=Hashable)
Number = TypeVar("Number", bound=np.generic)


def slices(count: int) -> list[slice]:
    """A few rows at a time, so that temporary arrays stay small."""
    return [slice(start, start + _SLICE_ROWS) for start in range(0, count, _SLICE_ROWS)]


def key_bytes(keys: Iterable[bytes], width: int) -> KeyBytes:
    return np.frombuffer(b"".join(key.ljust(width, b"\0") for key in keys), np.uint8).reshape(
        -1, width
    )


class Table(Generic[T]):
    """Gives each distinct value an id, in order of first use, so that a column can hold the ids."""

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

    def __init__(self, dtype: type[Number] | np.dtype[Number], *row_shape: int) -> None:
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
            # Spare room is free: the system allocates memory only when it is written to.
            grown = np.empty((3 * length, *self._data.shape[1:]), self._data.dtype)
            grown[: self._length] = self.values
            self._data = grown

    @property
    def with_spare_room(self) -> NDArray[Number]:
        return self._data

    def resize(self, length: int) -> None:
        """Drops rows, or takes in those that were written to the spare room."""
        self._length = length


def at_or_below(parent: Ids, marked: Mask) -> Mask:
    """The rows that are marked or have a marked ancestor. Cycles are tolerated."""
    if not marked.any():
        return marked.copy()
    # Most rows come right after their parent. First spread the marks within each such run of rows,
    # then from run to run, doubling the distance in each pass.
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
    """For each row, the root of its tree. A row without a parent is its own root."""
    top = np.where(parent < 0, np.arange(len(parent), dtype=np.int32), parent)
    for _ in range(len(parent).bit_length()):
        if np.array_equal(higher := top[top], top):
            break
        top = higher
    return top


def subtree_sums(parent: Ids, counts: np.ndarray) -> np.ndarray:
    """For each row, the sum of its own count and those of all its descendants."""
    sums, up = counts.astype(np.int64), parent.copy()
    for _ in range(len(parent).bit_length()):
        if not len(rows := np.flatnonzero(up >= 0)):
            break
        sums += np.bincount(up[rows], sums[rows], len(sums)).astype(np.int64)
        up[rows] = up[up[rows]]  # each pass doubles the distance
    return sums


def marked(numbers: Ids, count: int) -> Mask:
    """A mask that is True at `numbers`. It has one extra row, so that index NONE gives False."""
    column = np.zeros(count + 1, np.bool_)
    for part in slices(len(numbers)):
        column[numbers[part]] = True
    column[NONE] = False
    return column
