"""Reads many lines of a listing at once, where they differ only in the hex digits of a key.

This needs the C extension. Without it, `Layout.parse` reads each line.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kvaudit.core import kernel
from kvaudit.core.columns import KeyBytes, Mask
from kvaudit.core.entries import Form
from kvaudit.files.text import line_ends

_NOT_HEX = 0xFF
_NIBBLES = bytes(b"0123456789abcdef".find(byte) & _NOT_HEX for byte in range(256))


class Lines:
    """Text, and where each of its lines is."""

    def __init__(self, data: bytes) -> None:
        self.data = data if data.endswith(b"\n") else data + b"\n"
        self.ends = line_ends(self.data)
        self.starts = np.append(0, self.ends[:-1] + 1)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> bytes:
        return self.data[self.starts[row] : self.ends[row]]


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
        width, key_size = len(self.text), self.form.key_size
        rows = np.flatnonzero(among & (lines.ends - lines.starts == width))
        keys, fits = np.zeros((len(rows), key_size), np.uint8), np.zeros(len(rows), np.bool_)
        at = int(np.flatnonzero(self.digit >= 0)[-2 * key_size])
        template = self.text, self.digit.astype(np.int8), at, key_size
        kernel.native.read_names(lines.data, lines.starts[rows], *template, keys, fits)
        return (rows, keys) if fits.all() else (rows[fits], keys[fits])
