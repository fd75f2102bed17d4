"""Reads JSON records: one on each line, in an array, or indented one after another."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec

from kvaudit.core.request import Location
from kvaudit.files import limits
from kvaudit.files.errors import PARSE_ERRORS, CutShort, bad_input, refused
from kvaudit.files.objects import Nesting, steps
from kvaudit.files.source import peek
from kvaudit.files.text import PIECE_BYTES, Piece, TextInput, line_pieces, too_long

_HEAD_BYTES = 64 << 10
_PUNCTUATION = b"[], \t\n" + codecs.BOM_UTF8

# These must not match a logger's `[INFO]`, or a truncated first line.
_ARRAY = re.compile(rb'\s*\[\s*(?:[{"\]]|null\s*[,\]]|\Z)')
_INDENTED = re.compile(rb'\s*\{(?:[ \t]*|[^\n]*[,\[{])\n\s*(?:"[^"\n]*"\s*:|[0-9]|(?<=[ \t])\{)')
_STRING = re.compile(rb'[\[\],\s]*(?:("[^"\\]*(?:\\.[^"\\]*)*")|null)')


def is_array(head: bytes) -> bool:
    return _ARRAY.match(head) is not None


def is_indented(head: bytes) -> bool:
    return _INDENTED.match(head) is not None


def record_pieces(source: TextInput, size: int = PIECE_BYTES) -> Iterator[Piece]:
    """The records as JSON Lines, however the file arranges them."""
    head, text = peek(source.text(), _HEAD_BYTES)
    if is_array(head) or is_indented(head):
        return _as_lines(objects(text, source.label), source.label, size)
    return line_pieces(text, source.label, size)


def objects(text: Iterable[bytes], label: str) -> Iterator[tuple[int, bytes]]:
    """The outermost objects with their numbers. Other text among them comes out as it is.

    A number is the line where the object starts. Further objects on that line get the next ones.
    """
    number = open_arrays = 0
    for line, part, is_object in _parts(text, label):
        if not is_object:
            open_arrays += part.count(b"[") - part.count(b"]")
            stray = part.lstrip(_PUNCTUATION)
            line += part.count(b"\n", 0, len(part) - len(stray))
            part = stray.rstrip(_PUNCTUATION)
        if part:
            number = max(line, number + 1)
            yield number, part
    if open_arrays > 0:
        raise refused(Location(label, max(line, number)), "the array is cut short", CutShort)


def _parts(text: Iterable[bytes], label: str) -> Iterator[tuple[int, bytes, bool]]:
    """Alternates between objects and the text between them, each with its first line."""
    nesting, held = Nesting(), bytearray()
    line, inside = 1, False
    for step in steps(text):
        start = 0
        for edge in nesting.edges(step):
            held += step[start:edge]
            yield line, bytes(held), inside
            line += held.count(b"\n")
            held.clear()
            inside, start = not inside, edge
        held += step[start:]
        if len(held) > limits.MAX_LINE_BYTES:
            raise too_long(Location(label, line))
    if inside:
        raise refused(Location(label, line), "not valid JSON: it is cut short", CutShort)
    yield line, bytes(held), False


def _as_lines(records: Iterable[tuple[int, bytes]], label: str, size: int) -> Iterator[Piece]:
    numbers: list[int] = []
    lines = bytearray()
    try:
        for number, record in records:
            numbers.append(number)
            lines += record.replace(b"\n", b"\t")  # both are invalid inside a string
            lines += b"\n"
            if len(lines) >= size:
                yield Piece(label, numbers[0], bytes(lines), numbers)
                numbers, lines = [], bytearray()
    except CutShort:
        if numbers:
            yield Piece(label, numbers[0], bytes(lines), numbers)
        raise
    if numbers:
        yield Piece(label, numbers[0], bytes(lines), numbers)


def strings(text: Iterable[bytes], label: str) -> Iterator[list[str]]:
    """The items of an array of strings, some at a time. Nulls are left out."""
    held, line = b"", 1
    for step in chain(steps(text), [b""]):
        held += step
        items, end = [], 0
        while match := _STRING.match(held, end):
            try:
                items += [msgspec.json.decode(match[1])] if match[1] else []
            except PARSE_ERRORS as error:
                place = Location(label, line + held.count(b"\n", 0, match.end()))
                raise bad_input(place, error) from None
            end = match.end()
        yield items
        line, held = line + held.count(b"\n", 0, end), held[end:]
        rest = held.lstrip(_PUNCTUATION)
        if len(held) > limits.MAX_NAME_BYTES or (not step and (rest or b"]" not in held)):
            place = Location(label, line + held.count(b"\n", 0, len(held) - len(rest)))
            raise refused(place, "expected a name in quotes, or the end of the array")
