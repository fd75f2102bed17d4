"""Salt files: one tenant a line, as a bare salt or as a JSON object of a request's fields."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kvaudit.core.request import Location
from kvaudit.core.scope import SECRET_FIELDS, Scope, Value
from kvaudit.core.selection import ByTenant
from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_document, bad_input, refused
from kvaudit.files.fields import parse_scope
from kvaudit.files.records import is_array, is_indented, objects
from kvaudit.files.text import Piece, TextInput

_NUMBERS = re.compile(rb"\s*\[[\s0-9,]*\]\s*|\s*\[\s*(?:[0-9]+\s*,|\n).*", re.DOTALL)


SaltIds = Sequence[Callable[[bytes], int]]


def read_salts(path: Path, salt_ids: SaltIds) -> list[ByTenant]:
    """A tenant also matches each integer that `salt_ids` make of its salt."""
    source = TextInput(path)
    tenants = []
    for number, item in _items(source.whole(), source.label):
        location = Location(source.label, number)
        try:
            tenants.append(ByTenant(tuple(_spellings(item, salt_ids)), location))
        except PARSE_ERRORS as error:
            raise bad_input(location, error) from None
    if not tenants:
        raise refused(source.label, "holds no salt. Write one salt on each line")
    return tenants


def _items(text: bytes, label: str) -> Iterator[tuple[int, bytes]]:
    if is_array(text) or _NUMBERS.fullmatch(text):
        return _array_items(text, label)
    return objects([text], label) if is_indented(text) else Piece(label, 1, text).lines()


def _array_items(text: bytes, label: str) -> Iterator[tuple[int, bytes]]:
    """The items of a JSON array, with line numbers as a request log would give them."""
    try:
        items = msgspec.json.decode(text, type=list[msgspec.Raw])
    except PARSE_ERRORS as error:
        raise bad_document(label, text, error) from None
    line, number, passed = 1, 0, 0
    for item in map(bytes, items):
        start = text.index(item, passed)
        line += text.count(b"\n", passed, start)
        number = max(line, number + 1)
        line, passed = line + item.count(b"\n"), start + len(item)
        if item != b"null":
            yield number, item


def _spellings(item: bytes, salt_ids: SaltIds) -> Iterator[Scope]:
    if b"\0" in item:
        raise Malformed("holds a zero byte, so it is not text. Save it as UTF-8")
    line = item.decode().rstrip("\n")
    if line.lstrip().startswith("{"):
        scope = parse_scope(item.strip())
        if all(scope.get(name) is None for name in SECRET_FIELDS):
            raise Malformed(f"the object has none of {', '.join(SECRET_FIELDS)}")
        yield scope
        return
    # A line of text cannot say whether its spaces or quotes count, or whether 7 is a number.
    words = [line.strip()]
    with suppress(*PARSE_ERRORS):
        words.append(msgspec.json.decode(line, type=str))
    salts: list[Value] = [line]
    for word in filter(None, words):
        salts.append(word)
        if re.fullmatch(r"0|[1-9][0-9]{0,19}", word):
            salts.append(int(word))
        salts += (rule(word.encode()) for rule in salt_ids)
    yield from (Scope((("salt", salt),)) for salt in dict.fromkeys(salts))
