"""The pickle and CBOR bytes that engines hash.

`dumps` is the definition. `runs`, `head` and `tail` give the same bytes in pieces, so that a long
request's tokens are encoded in one pass: `head + parent + run + tail`.
"""

from __future__ import annotations

import pickle
import struct
import sys
from abc import ABC, abstractmethod
from functools import lru_cache
from io import BytesIO
from typing import Any

import cbor2
import numpy as np
from numpy.typing import NDArray

from kvaudit.core.request import Tokens
from kvaudit.schemes.table import utf8

MAX_TOKEN = 2**31 - 1
"""The largest token that `runs` takes. With its opcode it fills five bytes."""

MAX_MESSAGE = 2**16 - 1
"""The longest message that may be put together from pieces. Pickle cuts longer ones in frames."""

Cells = NDArray[np.uint64]
Sizes = NDArray[np.uint8]


class Tag(str):
    """A string literal in the engine's source. Pickle sees one object, however often it occurs."""


class Encoding(ABC):
    @abstractmethod
    def dumps(self, value: object) -> bytes:
        """The bytes of nested tuples of None, integers, bytes and strings."""

    @abstractmethod
    def head(self, key_size: int, block_size: int, rest: int) -> tuple[bytes, bytes]:
        """What precedes a parent key, and what follows it, before `rest` bytes of run and tail."""

    @abstractmethod
    def integer_head(self, parent: int, block_size: int, rest: int) -> bytes:
        """What precedes `rest` bytes of run and tail, where the parent is an integer."""

    @abstractmethod
    def tail(self, block_size: int, extra: object, *, integer: bool) -> bytes:
        """What follows a block's last token. `integer` says whether its parent is one."""

    @abstractmethod
    def cells(self, tokens: Tokens) -> tuple[Cells, Sizes]:
        """Each token's bytes, first byte lowest, and how many of them there are."""

    def runs(self, tokens: Tokens, block_size: int) -> list[bytes]:
        """The encoded tokens of each block. `tokens` holds whole blocks."""
        return _runs(self, tokens.astype(np.uint32, copy=False).tobytes(), block_size)


# One request is hashed under several generations in a row.
@lru_cache(maxsize=2)
def _runs(encoding: Encoding, tokens: bytes, block_size: int) -> list[bytes]:
    cells, sizes = encoding.cells(np.frombuffer(tokens, np.uint32))
    starts = np.zeros(len(sizes) + 1, np.intp)
    np.cumsum(sizes, out=starts[1:])
    # Cells are written whole and in order, so each covers the unused end of the one before.
    data = bytearray(starts[-1] + 8)
    np.ndarray(len(data) - 7, "<u8", data, strides=(1,))[starts[:-1]] = cells
    return list(map(BytesIO(data).read, np.diff(starts[::block_size]).tolist()))


class Pickle(Encoding):
    """Protocol 5."""

    _OPCODES = np.array([0, 0, *pickle.BININT1, *pickle.BININT2, 0, *pickle.BININT], np.uint64)

    def dumps(self, value: object) -> bytes:
        return pickle.dumps(_as_decoded(value), protocol=5)

    def head(self, key_size: int, block_size: int, rest: int) -> tuple[bytes, bytes]:
        before = pickle.SHORT_BINBYTES + bytes([key_size])
        after = pickle.MEMOIZE + (pickle.MARK if block_size > 3 else b"")
        return _frame(len(before) + key_size + len(after) + rest) + before, after

    def integer_head(self, parent: int, block_size: int, rest: int) -> bytes:
        # Protocol 2 spells integers alike, and has no frame to strip.
        start = pickle.dumps(parent, 2)[2:-1] + (pickle.MARK if block_size > 3 else b"")
        return _frame(len(start) + rest) + start

    def tail(self, block_size: int, extra: object, *, integer: bool) -> bytes:
        # Back-references count what came before, so cut the tail from a message of the same shape.
        zeros = (0,) * min(block_size, 4)
        head = (
            self.integer_head(0, block_size, 0)
            if integer
            else b"".join(self.head(0, block_size, 0))
        )
        return self.dumps((0 if integer else b"", zeros, extra))[len(head) + 2 * len(zeros) :]

    def cells(self, tokens: Tokens) -> tuple[Cells, Sizes]:
        sizes = _above(tokens, 0xFF) + _above(tokens, 0xFFFF) * 2 + 2
        return tokens.astype(np.uint64) << np.uint64(8) | self._OPCODES.take(sizes), sizes


class Cbor(Encoding):
    """Canonical CBOR."""

    _HEADS = np.array([0, 0, 0x18, 0x19, 0, 0x1A], np.uint64)
    _UNUSED_BITS = np.array([0, 56, 48, 40, 0, 24], np.uint64)

    def dumps(self, value: object) -> bytes:
        try:
            return cbor2.dumps(value, canonical=True)
        except UnicodeEncodeError:
            raise ValueError("a field of the request is not valid Unicode") from None

    def head(self, key_size: int, block_size: int, rest: int) -> tuple[bytes, bytes]:
        return _cbor_head(4, 3) + _cbor_head(2, key_size), _cbor_head(4, block_size)

    def integer_head(self, parent: int, block_size: int, rest: int) -> bytes:
        return _cbor_head(4, 3) + cbor2.dumps(parent) + _cbor_head(4, block_size)

    def tail(self, block_size: int, extra: object, *, integer: bool) -> bytes:
        return self.dumps(extra)

    def cells(self, tokens: Tokens) -> tuple[Cells, Sizes]:
        sizes = _above(tokens, 23) + _above(tokens, 0xFF) + _above(tokens, 0xFFFF) * 2 + 1
        big_endian = tokens.astype(np.uint64).byteswap() >> self._UNUSED_BITS.take(sizes)
        return big_endian | self._HEADS.take(sizes), sizes


def _frame(length: int) -> bytes:
    return struct.pack("<cBcQ", pickle.PROTO, 5, pickle.FRAME, length)


def _above(tokens: Tokens, limit: int) -> Sizes:
    return (tokens > limit).view(np.uint8)


@lru_cache(maxsize=64)
def _cbor_head(major_type: int, length: int) -> bytes:
    unsigned = cbor2.dumps(length)
    return bytes([major_type << 5 | unsigned[0]]) + unsigned[1:]


def _as_decoded(value: Any) -> Any:
    """`value` with the object identities that it has in the engine, since pickle records them.

    Strings decoded from a request are separate objects, except those that CPython keeps one of:
    the empty one, and single characters below U+0100. Decoding them anew gives just that.
    """
    if isinstance(value, tuple):
        return tuple([item if type(item) is int else _as_decoded(item) for item in value])
    if isinstance(value, Tag):
        return sys.intern(str(value))
    return utf8(value).decode() if isinstance(value, str) else value


PICKLE, CBOR = Pickle(), Cbor()
