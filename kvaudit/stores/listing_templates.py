"""Reads many lines of a listing at once, where they differ only in the hex digits of a key."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvaudit.core.columns import KeyBytes, Mask
from kvaudit.core.entries import Form

_NOT_HEX = 0xFF
_NIBBLES = bytes(b"0123456789abcdef".find(byte) & _NOT_HEX for byte in range(256))


class Lines:
    """Text, and where each of its lines is."""

    def __init__(self, data: bytes) -> None:
        self.data = data if data.endswith(b"\n") else data + b"\n"
        self._bytes = np.frombuffer(self.data, np.uint8)
        self.ends = np.flatnonzero(self._bytes == ord("\n"))
        self.starts = np.append(0, self.ends[:-1] + 1)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> bytes:
        return self.data[self.starts[row] : self.ends[row]]

    def matrix(self, rows: np.ndarray, width: int) -> np.ndarray:
        return np.asarray(sliding_window_view(self._bytes, width)[self.starts[rows]])


@dataclass(frozen=True, repr=False, eq=False)
class Template:
    """A name with a gap for each hex digit of its key."""

    form: Form
    text: np.ndarray
    digit: np.ndarray
    """By column: which hex digit of the key it holds, or -1. The last ones spell the whole key."""

    @classmethod
    def of(cls, form: Form, lead: str) -> Template:
        """`form` must spell its key in full-width hex. `lead` comes before each name."""

        def spell(digits: np.ndarray) -> np.ndarray:
            key = (digits[::2] << 4 | digits[1::2]).astype(np.uint8).tobytes()
            return np.frombuffer((lead + form.name(key)).encode(errors="surrogateescape"), np.uint8)

        places = np.arange(2 * form.key_size)
        text, nibble = spell(places * 0), np.frombuffer(_NIBBLES, np.uint8).astype(np.int64)
        digit = nibble[spell(places >> 4)] << 4 | nibble[spell(places & 15)]
        return cls(form, text, np.where(text != spell(places * 0 + 1), digit, -1))

    @property
    def fixed_parts(self) -> list[bytes]:
        return np.where(self.digit < 0, self.text, ord("\n")).tobytes().split(b"\n")

    def read(self, lines: Lines, among: Mask) -> tuple[np.ndarray, KeyBytes]:
        """The rows that are names of this form, and their keys."""
        width = len(self.text)
        rows = np.flatnonzero(among & (lines.ends - lines.starts == width))
        if not len(rows):
            return rows, np.empty((0, self.form.key_size), np.uint8)
        names, varying = lines.matrix(rows, width), np.flatnonzero(self.digit >= 0)
        repeats, whole = np.split(varying, [-2 * self.form.key_size])
        digits = names[:, whole[0] : whole[-1] + 1].tobytes().translate(_NIBBLES)
        nibbles = np.frombuffer(digits, np.uint8).reshape(len(rows), -1)

        wrong = (names ^ self.text) * (self.digit < 0)
        wrong[:, repeats] = names[:, repeats] ^ names[:, whole[self.digit[repeats]]]
        pairs = nibbles.view("<u2")
        keys = (pairs << 4 | pairs >> 8).astype(np.uint8)
        if _NOT_HEX not in digits and not wrong.any():
            return rows, keys
        fits = ~(wrong.any(axis=1) | (nibbles == _NOT_HEX).any(axis=1))
        return rows[fits], keys[fits]
