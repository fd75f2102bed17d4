"""Looks into JSON without decoding all of it: its nesting, its names and its nested values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import cast

import msgspec
import numpy as np

from kvaudit.files import limits
from kvaudit.files.errors import PARSE_ERRORS, Malformed
from kvaudit.files.source import CHUNK_BYTES

LOWER_CASE = bytes(range(256)).lower()
_SHORT_BYTES = 1 << 10
_NAME_BYTES = 64
_MAX_NAMES = 256
_FILLER = b"0123456789, \t"

NULL = msgspec.Raw(b"null")
LOST_CHARACTER = "\ufffd"
_STRING_OR_CONSTANT = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?|NaN|-?Infinity')
_ESCAPE = re.compile(rb"(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})|\\.")

Member = tuple[str, msgspec.Raw]
Steps = tuple[str, ...]

_MAX_PATH_LENGTH = 16
_PAIR_NAMES = ("name", "key", "header", "k"), ("value", "values", "v")
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_JSON_IN_STRING = re.compile(rb'"(?:\s|\\[nrt])*[{\[]')
_NUMBERS = re.compile(rb"\[[\s\[]*[-0-9]")


class Nesting:
    """Tracks the depth of brackets across chunks of text. By default it counts only braces."""

    def __init__(self, opening: bytes = b"{", closing: bytes = b"}") -> None:
        self._opening, self._brackets = opening, opening + closing
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self.deepest = 0

    def edges(self, data: bytes) -> list[int]:
        """The offsets in this chunk at which outermost values begin and end, alternating."""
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
    """Sets a fixed limit, because a parser's own depends on how deep the caller's stack is."""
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


class _Name:
    """Equal to nothing but itself, so that a dict keeps a name that is given twice."""

    __slots__ = ("text",)

    def __init__(self, _: type, text: str) -> None:
        self.text = text


_MEMBERS = msgspec.json.Decoder(dict[_Name, msgspec.Raw], dec_hook=_Name)


def members(text: bytes | msgspec.Raw) -> list[tuple[str, msgspec.Raw]]:
    """An object's names and unparsed values, in order, repeats included."""
    return [(name.text, value) for name, value in _MEMBERS.decode(text).items()]


def standardised(text: bytes) -> bytes:
    """Repairs what common JSON writers produce and the standard forbids.

    Python's NaN and Infinity become null. Half a surrogate pair, as JavaScript leaves when it cuts
    a text, becomes `LOST_CHARACTER`.
    """
    if b"NaN" in text or b"Infinity" in text:
        text = _STRING_OR_CONSTANT.sub(lambda m: m[0] if m[0][:1] == b'"' else b"null", text)
    return _ESCAPE.sub(lambda match: LOST_CHARACTER.encode() if match[1] else match[0], text)


def refuse_huge(text: bytes) -> None:
    """Call this before decoding, which takes many times the text's memory."""
    if len(text) > limits.MAX_TOKENS and text.count(b",") > limits.MAX_TOKENS:
        raise Malformed(f"more than {limits.MAX_TOKENS:,} tokens or other values")


def outline(text: bytes) -> bytes:
    """The text cut down to its names, in lower case, which is quick to search."""
    if len(text) > _SHORT_BYTES:
        *named, rest = text.split(b":", _MAX_NAMES)
        text = b":".join([*[part[-_NAME_BYTES:] for part in named], rest if b":" in rest else b""])
    return text.translate(LOWER_CASE, _FILLER)


def refuse_unclear(text: bytes, names: tuple[str, ...], shape: bytes | None = None) -> None:
    """Refuses what parsers read differently: deep nesting, and two values for one of `names`."""
    shape = outline(text) if shape is None else shape
    refuse_deep(text)
    for quoted in _quoted(names):
        if shape.count(quoted) > 1:
            return refuse_repeats(members(text), names)
    return None


def refuse_repeats(pairs: Iterable[tuple[str, msgspec.Raw]], names: tuple[str, ...]) -> None:
    seen: dict[str, msgspec.Raw] = {}
    for name, value in pairs:
        first = seen.setdefault(name, value) if name in names else value
        if first is not value and msgspec.json.decode(first) != msgspec.json.decode(value):
            raise Malformed(f"{name} is given twice, with different values")


@lru_cache(maxsize=1 << 10)
def _quoted(names: tuple[str, ...]) -> list[bytes]:
    return [f'"{name}"'.encode() for name in names]


def children(value: msgspec.Raw) -> list[Member]:
    """The members of an object, a list, or a string that holds either.

    A list's items are named by index. An item that is a name and a value, as in a list of HTTP
    headers, is also a member under that name.
    """
    start = first_byte(value)
    if start == b"{":
        return members(value)
    if start == b"[":
        items = _ITEMS.decode(value)
        return [*zip(map(str, range(len(items))), items, strict=True), *_named(items)]
    if _JSON_IN_STRING.match(value):
        text = msgspec.json.decode(value, type=str).lstrip().encode()
        return children(msgspec.Raw(standardised(text)))
    return []


def descendants(
    pairs: list[Member], enters: Callable[[Steps, msgspec.Raw], bool], above: Steps = ()
) -> Iterator[tuple[Steps, msgspec.Raw]]:
    """Each member with its path, and then what it holds, if `enters` accepts it."""
    for name, value in pairs:
        path = (*above, name)
        yield path, value
        if len(path) < _MAX_PATH_LENGTH and not is_list_of_numbers(value) and enters(path, value):
            with suppress(*PARSE_ERRORS):  # text that only starts like JSON
                yield from descendants(children(value), enters, path)


def first_byte(value: msgspec.Raw) -> bytes:
    return bytes(memoryview(value)[:1])


def is_list_of_numbers(value: msgspec.Raw) -> bool:
    return _NUMBERS.match(value) is not None


def _named(items: list[msgspec.Raw]) -> Iterator[Member]:
    pairs: Iterable[Sequence[msgspec.Raw]] = map(_pair, items)
    if len(items) % 2 == 0 and all(first_byte(item) == b'"' for item in items):
        pairs = zip(items[::2], items[1::2], strict=True)  # as Node's rawHeaders
    for pair in pairs:
        if len(pair) == 2 and first_byte(pair[0]) == b'"':
            yield msgspec.json.decode(pair[0], type=str), pair[1]


def _pair(item: msgspec.Raw) -> list[msgspec.Raw]:
    if first_byte(item) == b"{":
        fields = {name.lower(): value for name, value in members(item)}
        found = ([fields[name] for name in names if name in fields][:1] for names in _PAIR_NAMES)
        return list(chain.from_iterable(found))
    return _ITEMS.decode(item) if first_byte(item) == b"[" else []
