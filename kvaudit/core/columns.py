"""Column types. A real cache has ten million entries, so none of them is a Python object."""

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
