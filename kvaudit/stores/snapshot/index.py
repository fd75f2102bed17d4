"""`index.jsonl`: one line a page, with its key and the block that it holds."""

from __future__ import annotations

from array import array
from binascii import unhexlify
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvaudit.core import kernel
from kvaudit.core.columns import NONE, Ids, KeyBytes, Mask, Table
from kvaudit.core.numbering import Numbering, fingerprints, first_uses
from kvaudit.core.progress import Stage, tracked
from kvaudit.core.records import LOST, Records, extended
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
from kvaudit.files.text import Piece, TextInput
from kvaudit.stores.snapshot.manifest import INDEX, SnapshotFolder

T = TypeVar("T")

_PIECE_BYTES = 1 << 20
_SEPARATOR = 2**32 - 1
"""Stands between the tokens of two lines. Lines that have this token are read one by one."""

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


class _Json(msgspec.Struct, Generic[T], gc=False):
    key: str
    parent: str | None
    tokens: T
    scope: msgspec.Raw  # Left unparsed: a million lines spell a few hundred scopes.
    foreign: bool | None = None
    page: int | None = None
    digest: str | None = None
    mm: list[MediaItem] | None = None


_LINE = msgspec.json.Decoder(_Json[Slots])
_WITH_RAW_TOKENS = msgspec.json.Decoder(_Json[msgspec.Raw])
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


def _pieces(folder: SnapshotFolder) -> Iterator[Piece]:
    with folder.reading(INDEX):
        text = TextInput(folder.path / INDEX)
        stage = Stage("Reading the index", "bytes", text.size)
        yield from tracked(record_pieces(text, _PIECE_BYTES), stage, lambda piece: len(piece.data))


def read_texts(folder: SnapshotFolder) -> Iterator[tuple[int, bytes]]:
    """The index's lines, unparsed, with their numbers."""
    return (line for piece in _pieces(folder) for line in piece.lines())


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


def read_index(folder: SnapshotFolder, page_count: int) -> Index:
    reader = _ColumnReader(str(folder.path / INDEX), page_count)
    for piece in _pieces(folder):
        reader.add(piece)
    return reader.index()


class _ColumnReader:
    """Reads many lines at a time. `LineParser` defines what is valid, and reads all odd lines."""

    def __init__(self, file: str, page_count: int) -> None:
        self._file, self._page_count = file, page_count
        self._parser = LineParser(file)
        self._keys, self._parents, self._digests = bytearray(), bytearray(), bytearray()
        self._has_parent, self._has_digest, self._foreign = bytearray(), bytearray(), bytearray()
        self._lines, self._scope, self._pages = array("i"), array("i"), array("q")
        self._scopes: Table[Scope] = Table()
        self._tokens, self._lengths = array("I"), array("q", [0])
        self._media: dict[int, tuple[Media, ...]] = {}
        self._digest_tokens: dict[int, Mapping[int, bytes]] = {}

    def add(self, piece: Piece) -> None:
        if not (lines := dict(piece.lines())):
            return
        model = self._parser.parse(*next(iter(lines.items())))  # the others must be like it
        try:
            rows: Sequence[_Json[Any] | IndexLine] = self._add_plain(
                piece.data, lines.values(), model
            )
        except PARSE_ERRORS:
            rows = [self._add_line(self._parser.parse(*line)) for line in lines.items()]
        self._lines.fromlist(list(lines))
        self._has_parent.extend([row.parent is not None for row in rows])
        self._has_digest.extend([row.digest is not None for row in rows])
        self._foreign.extend([row.foreign for row in rows if row.foreign is not None])
        count, pages = self._page_count, [row.page for row in rows]
        self._pages.fromlist([n if n is not None and 0 <= n < count else NONE for n in pages])

    def _add_plain(
        self, data: bytes, texts: Collection[bytes], model: IndexLine
    ) -> list[_Json[Any]]:
        """Raises, and adds nothing, unless all lines are valid and have only 32-bit tokens."""
        if not kernel.IN_USE:
            raise _NotPlain
        refuse_huge(data)
        rows = list(map(_WITH_RAW_TOKENS.decode, texts))
        tokens, lengths = _plain_tokens([row.tokens for row in rows])
        foreign, page = [row.foreign for row in rows], [row.page for row in rows]
        digest, media = [row.digest for row in rows], [row.mm for row in rows]
        if any(media) or foreign.count(None) != (len(rows) if model.foreign is None else 0):
            raise _NotPlain
        scopes = [bytes(row.scope) for row in rows]
        absent = sum(column.count(None) for column in (foreign, page, digest, media))
        if _colons(data) != _colons(b"".join(scopes)) + len(_NAMES) * len(rows) - absent:
            for text in texts:  # see `_parse`
                refuse_unclear(text, _NAMES)
        keys = _hex([row.key for row in rows], len(model.key))
        parents = _hex([row.parent for row in rows], len(model.key))
        digests = _hex(digest, DIGEST_BYTES)
        numbers = {text: self._scopes.id(_scope(text)) for text in dict.fromkeys(scopes)}

        self._keys += keys
        self._parents += parents
        self._digests += digests
        self._tokens.frombytes(tokens.astype(self._tokens.typecode).tobytes())
        self._lengths.frombytes(lengths.tobytes())
        self._scope.fromlist([numbers[text] for text in scopes])
        return rows

    def _add_line(self, line: IndexLine) -> IndexLine:
        if line.media:
            self._media[len(self._scope)] = line.media
        if line.digests:
            self._digest_tokens[len(self._scope)] = line.digests
        self._keys += line.key
        self._parents += line.parent or b""
        self._digests += line.digest or b""
        self._tokens = extended(self._tokens, line.tokens)
        self._lengths.append(len(line.tokens))
        self._scope.append(self._scopes.id(line.scope))
        return line

    def index(self) -> Index:
        count = len(self._lines)
        width = len(self._keys) // count if count else 8
        keys, parents = (_matrix(each, width) for each in (self._keys, self._parents))
        parent = np.full(count, NONE, np.int32)
        parent[np.frombuffer(self._has_parent, np.bool_)] = _first_rows(keys, parents)
        has_digest = np.frombuffer(self._has_digest, np.bool_)
        digests = np.zeros((count, DIGEST_BYTES), np.uint8)
        digests[has_digest] = _matrix(self._digests, DIGEST_BYTES)
        records = Records(
            file=self._file,
            line=np.asarray(self._lines, np.int32),
            keys=keys,
            parent=parent,
            scope=np.asarray(self._scope, np.int32),
            scopes=self._scopes.values,
            tokens=np.asarray(self._tokens),
            bounds=np.cumsum(self._lengths),
            media=self._media,
            digests=self._digest_tokens,
            # An empty index has no line that leaves its writer in doubt.
            foreign=np.frombuffer(self._foreign, np.bool_) if len(self._foreign) == count else None,
        )
        return Index(records, np.asarray(self._pages, np.int64), digests, has_digest)


class _NotPlain(ValueError):
    """Some line must be read by itself."""


def _plain_tokens(arrays: list[msgspec.Raw]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of many JSON arrays, and each array's length."""
    text = b"".join(arrays).replace(b"][", b",%d," % _SEPARATOR)
    if not (text.startswith(b"[") and text.endswith(b"]")):
        raise _NotPlain
    values = np.frombuffer(kernel.native.parse_tokens(text[1:-1]), np.uint32)
    is_token = values != _SEPARATOR
    lengths = np.diff(np.flatnonzero(~is_token), prepend=-1, append=len(values)) - 1
    if not len(values) or len(lengths) != len(arrays):
        raise _NotPlain
    return values[is_token], lengths


def _colons(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(":")))


def _hex(texts: Sequence[str | None], size: int) -> bytes:
    """The bytes of all but the nulls, which must each be `size` bytes in hex."""
    given = [text for text in texts if text is not None]
    data = unhexlify("".join(given))
    if set(map(len, given)) - {2 * size}:
        raise _NotPlain
    return data


def _matrix(data: bytearray, width: int) -> KeyBytes:
    return np.frombuffer(data, np.uint8).reshape(-1, width)


def _first_rows(keys: KeyBytes, wanted: KeyBytes) -> Ids:
    """The first row of `keys` that equals each row of `wanted`, or `LOST`."""
    numbering = Numbering()
    numbering.reserve(len(keys))
    first = np.append(first_uses(numbering.number_keys(keys)), 0)
    rows = first[numbering.find(fingerprints(wanted, wanted.shape[1]))]
    whole = np.dtype((np.void, keys.shape[1]))
    return np.where((keys.view(whole)[rows] == wanted.view(whole))[:, 0], rows, LOST)
