"""Numbers millions of keys, without an object for each."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
import xxhash

from kvaudit.core.columns import NONE, Column, Ids, KeyBytes, Mask, Words, key_bytes

PRINT_WORDS = 3
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
SLICE = 1 << 15
"""Rows handled at a time, so that temporary arrays stay small."""


def fingerprints(keys: KeyBytes, key_size: int) -> Words:
    """Each key's first 8 bytes, its last 8, and a checksum of what lies between.

    The ends stay as they are, because engines that publish a short hash use one of the two.
    """
    whole, end = keys[:, :key_size], min(key_size, 8)
    prints = np.zeros((len(keys), 8 * PRINT_WORDS), np.uint8)
    prints[:, :end], prints[:, 8 : 8 + end] = whole[:, :end], whole[:, -end:]
    words = prints.view(np.uint64)
    for start in range(8, key_size - 8, 8):
        middle = np.ascontiguousarray(whole[:, start : start + 8]).view(np.uint64)
        words[:, 2] = words[:, 2] * _SPREAD + middle[:, 0]
    return words


def suffix_marks(suffixes: Sequence[str]) -> Words:
    """What to XOR into a fingerprint so that it covers the key's suffix too."""
    marks = (
        xxhash.xxh3_128_digest(suffix.encode(errors="surrogatepass")) if suffix else b""
        for suffix in suffixes
    )
    return key_bytes(marks, 8 * PRINT_WORDS).view(np.uint64)


class Numbering:
    """Numbers rows of words in the order met: a hash table with linear probing, in NumPy."""

    def __init__(self, words: int = PRINT_WORDS) -> None:
        """With 2 words it folds fingerprints to 128 bits, and short hashes cannot be matched."""
        self._words = words
        self._values = Column(np.uint64, words)
        self._slots = np.full(1 << 10, NONE, np.int32)

    def __len__(self) -> int:
        return len(self._values)

    @property
    def values(self) -> Words:
        return self._values.values

    def number(self, values: Words) -> Ids:
        """The number of each value. New ones get the next numbers."""
        numbers = np.empty(len(values), np.int32)
        for start in range(0, len(values), SLICE):
            numbers[start : start + SLICE] = self._number(
                self._folded(values[start : start + SLICE])
            )
        return numbers

    def number_keys(self, keys: KeyBytes) -> Ids:
        """`number` for keys that are as wide as their column, and have no suffix."""
        return self.number(fingerprints(keys, keys.shape[1]))

    def first(self, count: int) -> Numbering:
        """The numbering as it stood when it had that many values."""
        earlier = Numbering(self._words)
        earlier.number(self.values[:count])
        return earlier

    def find(self, values: Words) -> Ids:
        """The number of each value, or NONE."""
        numbers, values = np.full(len(values), NONE, np.int32), self._folded(values)
        pending, slot = np.arange(len(values)), self._home(values)
        while len(pending):
            held = self._slots[slot]
            pending, slot, held = (column[held != NONE] for column in (pending, slot, held))
            hit = self._equal(held, values[pending])
            numbers[pending[hit]] = held[hit]
            pending, slot = pending[~hit], self._next(slot[~hit])
        return numbers

    def _folded(self, values: Words) -> Words:
        if values.shape[1] == self._words:
            return values
        folded = values[:, :2].copy()
        folded[:, 0] += values[:, 2] * _SPREAD
        return folded

    def _number(self, values: Words) -> Ids:
        known = len(self)
        self.reserve(known + len(values))
        # Every value enters under a provisional number; those that win a slot are the new ones.
        self._values.extend(values)
        provisional = np.arange(known, known + len(values), dtype=np.int32)
        slots = self._place(provisional, values)
        is_new = self._slots[slots] == provisional
        self._values.truncate(known)
        self._values.extend(values[is_new])
        self._slots[slots[is_new]] = np.arange(known, len(self), dtype=np.int32)
        return self._slots.take(slots)

    def reserve(self, count: int) -> None:
        """Makes room for `count` values."""
        self._values.reserve(count)
        if count * 3 <= len(self._slots) * 2:
            return
        size = max(count * 3 // 2 + 1, 2 * len(self._slots))
        del self._slots  # before its successor is made
        self._slots = np.full(size, NONE, np.int32)
        for start in range(0, len(self), SLICE):
            values = self.values[start : start + SLICE]
            self._place(np.arange(start, start + len(values), dtype=np.int32), values)

    def _place(self, numbers: Ids, values: Words) -> np.ndarray:
        """The slot of each value: where an equal one is, or a free one, which it takes."""
        slots = self._home(values)
        pending = np.arange(len(values))
        while len(pending):
            slot, number = slots[pending], numbers[pending]
            free = np.flatnonzero(self._slots[slot] == NONE)[::-1]  # so that the first one wins
            self._slots[slot[free]] = number[free]
            held = self._slots[slot]
            beaten = held != number
            pending = pending[beaten]
            pending = pending[~self._equal(held[beaten], values.take(pending, axis=0))]
            slots[pending] = self._next(slots[pending])
        return slots

    def _equal(self, numbers: Ids, values: Words) -> Mask:
        held = self.values.take(numbers, axis=0)
        equal: Mask = reduce(np.logical_and, (held == values).T)
        return equal

    def _home(self, values: Words) -> np.ndarray:
        mixed = reduce(lambda total, word: total * _SPREAD + word, values.T)
        fraction = (mixed * _SPREAD) >> _HALF
        return np.asarray((fraction * np.uint64(len(self._slots))) >> _HALF).view(np.int64)

    def _next(self, slots: np.ndarray) -> np.ndarray:
        return np.asarray(np.where(slots + 1 == len(self._slots), 0, slots + 1))
