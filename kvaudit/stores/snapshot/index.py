"""`index.jsonl`: one line a page, with its key and the block that it holds."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvaudit.core.columns import NONE, Mask
from kvaudit.core.progress import Stage, tracked
from kvaudit.core.records import Records, RecordsBuilder
from kvaudit.core.request import Location, Media
from kvaudit.core.scope import Scope
from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_input
from kvaudit.files.fields import (
    MediaItem,
    Slots,
    hex_bytes,
    media_of,
    parse_scope,
    split_digests,
)
from kvaudit.files.objects import refuse_huge, refuse_unclear
from kvaudit.files.records import record_pieces
from kvaudit.files.text import TextInput
from kvaudit.stores.snapshot.manifest import INDEX, SnapshotFolder

DIGEST_BYTES = 16
Digests = NDArray[np.uint8]
"""One page digest a row."""


class IndexLine(msgspec.Struct, frozen=True, gc=False):
    """A validated line of the index."""

    number: int
    key: bytes
    parent: bytes | None
    tokens: list[int]
    scope: Scope
    foreign: bool | None
    page: int | None
    digest: bytes | None
    """Of the page."""
    media: tuple[Media, ...]
    digests: Mapping[int, bytes]
    """Digest tokens, by position. Their slots in `tokens` hold 0."""

    def __repr__(self) -> str:
        return f"IndexLine({self.number}, key={self.key.hex()})"


class _Json(msgspec.Struct, gc=False):
    key: str
    parent: str | None
    tokens: Slots
    scope: msgspec.Raw  # Left unparsed: a million lines spell a few hundred scopes.
    foreign: bool | None = None
    page: int | None = None
    digest: str | None = None
    mm: list[MediaItem] | None = None


_LINE = msgspec.json.Decoder(_Json)
_NAMES = _Json.__struct_fields__
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class LineParser:
    """Validates the lines of one index, each by itself and against the first."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._first: IndexLine | None = None

    def parse(self, number: int, text: bytes) -> IndexLine:
        try:
            line = _parse(number, text)
            first = self._first = self._first or line
            if len(line.key) != len(first.key):
                raise Malformed(
                    f"key has {len(line.key)} bytes, but line {first.number}'s has {len(first.key)}"
                )
            if (line.foreign is None) != (first.foreign is None):
                raise Malformed(
                    f"only one of lines {first.number} and {number} has foreign; "
                    "give it on every line or on none"
                )
        except PARSE_ERRORS as error:
            raise bad_input(Location(self._file, number), error) from None
        return line


def _parse(number: int, text: bytes) -> IndexLine:
    refuse_huge(text)
    raw = _LINE.decode(text)
    # Each field has a colon. A line with none to spare repeats no field, and hides nothing deep.
    scope = bytes(raw.scope)
    optional = (raw.foreign, raw.page, raw.digest, raw.mm)
    if text.count(b":") != scope.count(b":") + len(_NAMES) - optional.count(None):
        refuse_unclear(text, _NAMES)
    key = hex_bytes(raw.key, "key")
    tokens, digests = split_digests(raw.tokens)
    if not tokens:
        raise Malformed("tokens is empty")
    return IndexLine(
        number,
        key,
        None if raw.parent is None else hex_bytes(raw.parent, "parent", len(key)),
        tokens,
        _scope(scope),
        raw.foreign,
        raw.page,
        None if raw.digest is None else hex_bytes(raw.digest, "digest", DIGEST_BYTES),
        media_of(raw.mm, len(tokens), whole=False) if raw.mm else (),
        digests,
    )


@lru_cache(maxsize=1 << 16)
def _scope(text: bytes) -> Scope:
    if text == b"null":
        return Scope()
    if not text.startswith(b"{"):
        raise Malformed("scope is not an object")
    return parse_scope(text)


def read_texts(folder: SnapshotFolder) -> Iterator[tuple[int, bytes]]:
    """The index's lines, unparsed, with their numbers."""
    with folder.reading(INDEX):
        text = TextInput(folder.path / INDEX)
        stage = Stage("Reading the index", "bytes", text.size)
        for piece in tracked(record_pieces(text, 1 << 20), stage, lambda piece: len(piece.data)):
            yield from piece.lines()


def read_lines(folder: SnapshotFolder) -> Iterator[IndexLine]:
    parser = LineParser(str(folder.path / INDEX))
    return (parser.parse(number, text) for number, text in read_texts(folder))


def edited(text: bytes, changes: Mapping[str, object]) -> bytes:
    """A valid line with some fields set. The others stay exactly as they were spelled."""
    if b"\t" in text:  # it was indented
        text = msgspec.json.format(text, indent=-1)
    return msgspec.json.encode({**_FIELDS.decode(text), **changes}) + b"\n"


@dataclass(frozen=True, repr=False, eq=False)
class Index:
    """The whole index as columns. Row i is its i-th line that is not blank."""

    records: Records
    page: NDArray[np.int64]
    """`NONE` where a line names no page that the snapshot has."""
    digest: Digests
    has_digest: Mask

    @classmethod
    def of(cls, file: str, lines: Iterable[IndexLine], page_count: int) -> Index:
        builder = RecordsBuilder(file)
        pages, digests, has_digest = array("q"), bytearray(), bytearray()
        foreign: list[bool] = []
        for line in lines:
            builder.add(
                line.number,
                line.key,
                line.parent,
                line.tokens,
                line.scope,
                line.media,
                line.digests,
            )
            page = line.page
            pages.append(page if page is not None and 0 <= page < page_count else NONE)
            digests += line.digest or bytes(DIGEST_BYTES)
            has_digest.append(line.digest is not None)
            if line.foreign is not None:
                foreign.append(line.foreign)
        return cls(
            # An empty index has no line that leaves its writer in doubt.
            builder.build(foreign if len(foreign) == len(pages) else None),
            np.asarray(pages, np.int64),
            np.frombuffer(digests, np.uint8).reshape(-1, DIGEST_BYTES),
            np.frombuffer(has_digest, np.bool_),
        )
