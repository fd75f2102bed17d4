"""Follows JSON's brackets through a stream, in columns, without decoding it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from kvaudit.files import limits
from kvaudit.files.chunks import CHUNK_BYTES
from kvaudit.files.errors import Malformed


class Nesting:
    """Takes a text step by step. By default only objects count."""

    def __init__(self, opening: bytes = b"{", closing: bytes = b"}") -> None:
        self._opening, self._brackets = opening, opening + closing
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self.deepest = 0

    def edges(self, data: bytes) -> list[int]:
        """Where outermost values begin and end in this step, by turns."""
        text = np.frombuffer(self._without_escapes(data), np.uint8)
        quotes = np.flatnonzero(text == ord('"'))
        brackets = np.flatnonzero(_among(text, self._brackets))
        brackets = brackets[np.searchsorted(quotes, brackets) % 2 == self._in_string]
        self._in_string ^= bool(len(quotes) % 2)

        opens = _among(text[brackets], self._opening)
        depth = np.concatenate(([self._depth], np.where(opens, 1, -1))).cumsum()
        depth -= np.minimum.accumulate(depth.clip(max=0))  # A stray bracket closes nothing.
        self._depth, self.deepest = int(depth[-1]), max(self.deepest, int(depth.max()))
        edges = (brackets + ~opens)[np.diff(depth > 0)]
        return cast("list[int]", edges.tolist())

    def _without_escapes(self, data: bytes) -> bytes:
        if self._escaped and data.startswith((b"\\", b'"')):
            data = b"_" + data[1:]
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = data.endswith(b"\\")
        return data


def _among(text: np.ndarray, characters: bytes) -> np.ndarray:
    found: np.ndarray = text == characters[0]
    for character in characters[1:]:
        found |= text == character
    return found


def steps(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes in chunks that are neither large nor empty."""
    for chunk in chunks:
        for start in range(0, len(chunk), CHUNK_BYTES):
            yield chunk[start : start + CHUNK_BYTES]


def refuse_deep(text: bytes) -> None:
    """Parsers give up at a depth that depends on the stack, and so on who calls them."""
    if len(text) <= limits.MAX_DEPTH:
        return
    # Removing a rare byte is several times quicker than counting it.
    if len(text) - len(text.replace(b"[", b"").replace(b"{", b"")) <= limits.MAX_DEPTH:
        return
    nesting = Nesting(b"[{", b"]}")
    for step in steps([text]):
        nesting.edges(step)
        if nesting.deepest > limits.MAX_DEPTH:
            raise Malformed(f"nested too deeply: over {limits.MAX_DEPTH} levels")
