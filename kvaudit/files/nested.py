"""The values nested in a line of JSON, as gateways and log drivers wrap them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.objects import members, standardised

Member = tuple[str, msgspec.Raw]
Steps = tuple[str, ...]

_DEEPEST = 8
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_JSON_IN_STRING = re.compile(rb'"(?:\s|\\[nrt])*[{\[]')
_NUMBERS = re.compile(rb"\[[\s\[]*[-0-9]")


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
        if len(path) < _DEEPEST and not is_list_of_numbers(value) and enters(path, value):
            with suppress(*PARSE_ERRORS):  # text that only starts like JSON
                yield from descendants(children(value), enters, path)


def first_byte(value: msgspec.Raw) -> bytes:
    return bytes(memoryview(value)[:1])


def is_list_of_numbers(value: msgspec.Raw) -> bool:
    return _NUMBERS.match(value) is not None


def _named(items: list[msgspec.Raw]) -> Iterator[Member]:
    for item in items:
        name = value = None
        if first_byte(item) == b"{":
            fields = {key.lower(): each for key, each in members(item)}
            name, value = fields.get("name", fields.get("key")), fields.get("value")
        elif first_byte(item) == b"[" and len(pair := _ITEMS.decode(item)) == 2:
            name, value = pair
        if name is not None and value is not None and first_byte(name) == b'"':
            yield msgspec.json.decode(name, type=str), value
