"""The pickle and CBOR bytes that engines hash."""

from __future__ import annotations

import pickle
import sys
from abc import ABC, abstractmethod
from typing import Any

import cbor2

from kvaudit.schemes.table import utf8

_FRAME_START = 11


class Tag(str):
    """A string literal in the engine's source. Pickle sees one object, however often it occurs."""


class Encoding(ABC):
    is_cbor = False

    @abstractmethod
    def dumps(self, value: object) -> bytes:
        """The bytes of nested tuples of None, integers, bytes and strings, after `as_decoded`."""

    @abstractmethod
    def tail(self, block_size: int, extra: object, *, integer: bool) -> bytes:
        """What follows the last token in `(parent, tokens, extra)`. The parent may be an int."""


class Pickle(Encoding):
    def dumps(self, value: object) -> bytes:
        return pickle.dumps(value, 5)

    def tail(self, block_size: int, extra: object, *, integer: bool) -> bytes:
        # Back-references count what came before, so cut the tail from a message of the same shape.
        tokens = (*[0] * min(block_size - 1, 3), 1)
        message = self.dumps((0 if integer else b"", tokens, extra))
        return message[_FRAME_START:].partition(pickle.BININT1 + b"\1")[2]


class Cbor(Encoding):
    is_cbor = True

    def dumps(self, value: object) -> bytes:
        return cbor2.dumps(value, canonical=True)

    def tail(self, block_size: int, extra: object, *, integer: bool) -> bytes:
        return self.dumps(extra)


def as_decoded(value: Any) -> Any:
    """`value` with the object identities that it has in the engine, since pickle records them.

    Strings decoded from a request are separate objects, except those that CPython keeps one of:
    the empty one, and single characters below U+0100. Decoding them anew gives just that.
    """
    if isinstance(value, tuple):
        return tuple([item if type(item) is int else as_decoded(item) for item in value])
    if isinstance(value, Tag):
        return sys.intern(str(value))
    return utf8(value).decode() if isinstance(value, str) else value


PICKLE, CBOR = Pickle(), Cbor()
