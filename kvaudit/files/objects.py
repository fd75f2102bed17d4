"""What must hold of a JSON object's text before its decoded value can be believed."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

import msgspec

from kvaudit.files import limits
from kvaudit.files.errors import Malformed
from kvaudit.files.nesting import refuse_deep

_LOWER_CASE = bytes(range(256)).lower()
_SHORT_BYTES = 1 << 10
_NAME_BYTES = 64
_MOST_NAMES = 256
_FILLER = b"0123456789, \t"

LOST_CHARACTER = "\ufffd"
_STRING_OR_CONSTANT = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?|NaN|-?Infinity')
_ESCAPE = re.compile(rb"(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})|\\.")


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
    """Mends what common writers of JSON allow and the standard does not.

    Python's NaN and Infinity become null. Half a surrogate pair, as JavaScript leaves when it cuts
    a text, becomes `LOST_CHARACTER`.
    """
    if b"NaN" in text or b"Infinity" in text:
        text = _STRING_OR_CONSTANT.sub(lambda m: m[0] if m[0][:1] == b'"' else b"null", text)
    return _ESCAPE.sub(lambda match: LOST_CHARACTER.encode() if match[1] else match[0], text)


def refuse_huge(text: bytes) -> None:
    """Before decoding, which takes many times the text's memory."""
    if len(text) > limits.MAX_TOKENS and text.count(b",") > limits.MAX_TOKENS:
        raise Malformed(f"more than {limits.MAX_TOKENS:,} tokens or other values")


def outline(text: bytes) -> bytes:
    """Little but the names, in lower case and without numbers or spacing: quick to search."""
    if len(text) > _SHORT_BYTES:
        *named, rest = text.split(b":", _MOST_NAMES)
        text = b":".join([*[part[-_NAME_BYTES:] for part in named], rest if b":" in rest else b""])
    return text.translate(_LOWER_CASE, _FILLER)


def refuse_unclear(text: bytes, names: tuple[str, ...], shape: bytes | None = None) -> None:
    """Refuses what parsers differ on: deep nesting, and two values for one of `names`."""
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
