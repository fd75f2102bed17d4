"""The values nested in a line of JSON, as gateways and log drivers wrap them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import msgspec

from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.objects import members, standardised

Member = tuple[str, msgspec.Raw]
Steps = tuple[str, ...]

_DEEPEST = 16
_PAIR_NAMES = ("name", "key", "header", "k"), ("value", "values", "v")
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
