"""Gives each distinct key a small integer, so that columns over keys can be plain arrays.

Keys differ in length, so each is first reduced to a fingerprint of three 64-bit words.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
import xxhash

from kvaudit.core import kernel
from kvaudit.core.columns import NONE, Column, Ids, KeyBytes, Mask, Words, key_bytes, slices

FINGERPRINT_WORDS = 3
"""64-bit words in a fingerprint."""

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WORD = np.uint64(32)


def fingerprints(keys: KeyBytes, key_size: int) -> Words:
    """Each key's first 8 bytes, its last 8, and a checksum of what lies between.

    Both ends are kept verbatim, because an engine that publishes a 64-bit hash uses one of them.
    """
    if kernel.IN_USE and 8 <= key_size <= keys.shape[1]:
        prints = np.empty((len(keys), FINGERPRINT_WORDS), np.uint64)
        kernel.native.fingerprints(np.ascontiguousarray(keys), keys.shape[1], key_size, prints)
        return prints
    whole, end = keys[:, :key_size], min(key_size, 8)
    packed = np.zeros((len(keys), 8 * FINGERPRINT_WORDS), np.uint8)
    packed[:, :end], packed[:, 8 : 8 + end] = whole[:, :end], whole[:, -end:]
    words = packed.view(np.uint64)
    for start in range(8, key_size - 8, 8):
        middle = np.ascontiguousarray(whole[:, start : start + 8]).view(np.uint64)
        words[:, 2] = words[:, 2] * _MULTIPLIER + middle[:, 0]
    return words


def suffix_marks(suffixes: Sequence[str]) -> Words:
    """What to XOR into a fingerprint so that it covers the key's suffix too."""
    marks = (
        xxhash.xxh3_128_digest(suffix.encode(errors="surrogatepass")) if suffix else b""
        for suffix in suffixes
    )
    return key_bytes(marks, 8 * FINGERPRINT_WORDS).view(np.uint64)


def first_uses(numbers: Ids) -> np.ndarray:
    """Where each number first occurs, if they were given out in order from 0."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=NONE))


class Numbering:
    """Numbers distinct rows of words in order of first use. A hash table with linear probing."""

    def __init__(self, words: int = FINGERPRINT_WORDS) -> None:
        """`words=2` saves memory by folding fingerprints, but then 64-bit hashes cannot match."""
        self._words = words
        self.clear()

    def clear(self) -> None:
        self._values = Column(np.uint64, self._words)
        self._slots = np.full(1 << 10, NONE, np.int32)

    def __len__(self) -> int:
        return len(self._values)

    @property
    def values(self) -> Words:
        return self._values.values

    def number(self, values: Words) -> Ids:
        """The number of each value. New ones get the next numbers."""
        numbers = np.empty(len(values), np.int32)
        for part in slices(len(values)):
            numbers[part] = self._number(self._folded(values[part]))
        return numbers

    def number_keys(self, keys: KeyBytes) -> Ids:
        """Like `number`, for keys that fill their rows and have no suffix."""
        return self.number(fingerprints(keys, keys.shape[1]))

    def first(self, count: int) -> Numbering:
        """A copy that has only the first `count` values."""
        earlier = Numbering(self._words)
        earlier.number(self.values[:count])
        return earlier

    def find(self, values: Words) -> Ids:
        """The number of each value, or NONE."""
        numbers, values = np.full(len(values), NONE, np.int32), self._folded(values)
        if kernel.IN_USE:
            return self._look_up(values, adds=False)
        pending, slot = np.arange(len(values)), self._first_slot(values)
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
        folded[:, 0] += values[:, 2] * _MULTIPLIER
        return folded

    def _number(self, values: Words) -> Ids:
        known = len(self)
        self.reserve(known + len(values))
        if kernel.IN_USE:
            return self._look_up(values, adds=True)
        # Insert every value under a provisional number. Those that get a free slot are new.
        self._values.extend(values)
        provisional = np.arange(known, known + len(values), dtype=np.int32)
        slots = self._place(provisional, values)
        is_new = self._slots[slots] == provisional
        self._values.resize(known)
        self._values.extend(values[is_new])
        self._slots[slots[is_new]] = np.arange(known, len(self), dtype=np.int32)
        return self._slots.take(slots)

    def _look_up(self, values: Words, *, adds: bool) -> Ids:
        numbers, rows = np.empty(len(values), np.int32), self._values
        table = self._slots, rows.with_spare_room, len(rows), self._words
        rows.resize(kernel.native.number(*table, np.ascontiguousarray(values), adds, numbers))
        return numbers

    def reserve(self, count: int) -> None:
        """Makes room for `count` values."""
        self._values.reserve(count)
        if count * 3 <= len(self._slots) * 2:
            return
        size = max(count * 3 // 2 + 1, 2 * len(self._slots))
        del self._slots  # free the old table before allocating the new one
        self._slots = np.full(size, NONE, np.int32)
        values = self.values
        self._values.resize(0)
        self.number(values)  # each is written back to the row that it came from

    def _place(self, numbers: Ids, values: Words) -> np.ndarray:
        """The slot of each value: that of an equal value, or else a free one, which it takes."""
        slots = self._first_slot(values)
        pending = np.arange(len(values))
        while len(pending):
            slot, number = slots[pending], numbers[pending]
            free = np.flatnonzero(self._slots[slot] == NONE)[::-1]  # so that the first one wins
            self._slots[slot[free]] = number[free]
            held = self._slots[slot]
            occupied = held != number
            pending = pending[occupied]
            pending = pending[~self._equal(held[occupied], values.take(pending, axis=0))]
            slots[pending] = self._next(slots[pending])
        return slots

    def _equal(self, numbers: Ids, values: Words) -> Mask:
        held = self.values.take(numbers, axis=0)
        equal: Mask = reduce(np.logical_and, (held == values).T)
        return equal

    def _first_slot(self, values: Words) -> np.ndarray:
        mixed = reduce(lambda total, word: total * _MULTIPLIER + word, values.T)
        fraction = (mixed * _MULTIPLIER) >> _HALF_WORD
        return np.asarray((fraction * np.uint64(len(self._slots))) >> _HALF_WORD).view(np.int64)

    def _next(self, slots: np.ndarray) -> np.ndarray:
        return np.asarray(np.where(slots + 1 == len(self._slots), 0, slots + 1))
