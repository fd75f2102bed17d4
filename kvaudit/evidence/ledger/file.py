"""Reads one ledger file: its header, its scopes, its gaps and its records."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec

from kvaudit.core.errors import KvauditError
from kvaudit.core.request import Location
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.evidence.ledger.lines import (
    CONTENT_BYTES,
    FORMAT,
    VERSION,
    DigestedScope,
    Head,
    Header,
    Record,
)
from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_input, refused
from kvaudit.files.fields import scope_of
from kvaudit.files.text import Piece, TextInput
from kvaudit.schemes.views import Shortened, in_full

_PIECE_BYTES = 1 << 20
_HEADER_FIELD = re.compile(rb'"format"\s*:\s*"%b"' % FORMAT.encode())
_IS_HEADER = re.compile(rb"\s*\{[^\n]*?" + _HEADER_FIELD.pattern)
_NUMBER = re.compile(rb'\{"n": ?([0-9]{1,18}),')
_BEFORE_NUMBER_ENDS = re.compile(rb'\{("(n("(: ?[0-9]*)?)?)?)?\s*')

_decode_head = msgspec.json.Decoder(Head).decode
_decode_record = msgspec.json.Decoder(Record).decode


def is_ledger(text: TextInput) -> bool:
    with suppress(KvauditError):  # The reader of logs reports it.
        return bool(_IS_HEADER.match(next(text.text(), b"")[:4096]))
    return False


class Line(NamedTuple):
    file: LedgerFile
    number: int
    data: bytes

    @property
    def location(self) -> Location:
        return Location(self.file.text.label, self.number)

    def record(self) -> Record:
        try:
            record = _decode_record(self.data)
            if not record.keys or any(
                len(each) != len(self.file.header.schemes) or max(each) >= len(record.chains)
                for each in record.keys
            ):
                raise Malformed("its keys do not fit the header's schemes")
        except PARSE_ERRORS as error:
            raise bad_input(self.location, error) from None
        return record

    def chain(self, record: Record, scheme: Scheme, variant: int = 0) -> bytes:
        """The keys that the record lists under the scheme, concatenated."""
        whole = in_full(scheme)
        column = self.file.columns.get(whole.key_label)
        if column is None:
            return b""
        keys, size = record.chains[record.keys[variant][column]], whole.key_size
        if len(keys) % size or len(keys) // size > len(record.content) // CONTENT_BYTES:
            raise refused(self.location, "its keys do not fit its blocks")
        if not isinstance(scheme, Shortened):
            return keys
        return b"".join(keys[at : at + size][scheme.shown] for at in range(0, len(keys), size))


class LedgerFile:
    """`survey` must be read to its end first. Lines that a tap appends later are not read."""

    def __init__(self, text: TextInput) -> None:
        self.text = text
        self.header = _header(text)
        self.columns = {label: column for column, label in enumerate(self.header.schemes)}
        self.scopes: dict[bytes, Scope] = {}
        """By its JSON, each scope with digests for secrets."""
        self.trials: dict[Scope, list[str | None]] = {}
        self.plain: dict[Any, Any] = {}
        """The values of digests that the file itself shows."""
        self.unfinished: dict[int, tuple[Location, Scope]] = {}
        """By number, the requests that may have written keys which no record lists."""
        self.requests = 0
        self.unconfirmed = 0
        self.gaps = 0
        """How many requests may have written any key at all."""
        self.has_tokens = True
        """Whether every record has its tokens and its salt."""
        self._is_record = bytearray()
        """For each line that is not blank."""

    def survey(self) -> Iterator[Line]:
        """Reads all but the keys, and yields the line of each record."""
        self.header = _header(self.text)  # A tap may have raised its counts meanwhile.
        self.unfinished, self.unconfirmed, self._is_record = {}, 0, bytearray(1)
        admitted, finished = dict[int, int](), dict[int, int]()  # by number, the line's hash
        with_media, torn, stray = set[int](), set[int](), 0
        for line in islice(chain.from_iterable(self._pieces()), 1, None):
            self._is_record.append(False)
            if (head := self._head(line)) is None:
                if number := _NUMBER.match(line.data):
                    torn.add(int(number[1]))
                elif not _BEFORE_NUMBER_ENDS.fullmatch(line.data):
                    stray += 1
                continue
            hashes = admitted if head.prompt_tokens is None else finished
            own = hash(line.data.strip())
            if hashes.get(head.n) == own:
                continue
            stray += head.n in hashes  # It is from another file, whose other lines may be lost.
            hashes[head.n], scope = own, self._scope(head, line)
            if head.media:
                with_media.add(head.n)
            if head.streamed or head.n not in finished:
                self.unfinished[head.n] = line.location, scope
            elif hashes is finished:
                self.unfinished.pop(head.n, None)
            if hashes is finished:
                self._is_record[-1] = True
                self.unconfirmed += head.unconfirmed
                self.has_tokens &= bool(head.tokens and (head.salt or not scope.get("salt")))
                yield line
        if not self.has_tokens:  # Someone may have deleted them, and left the header as it was.
            self.header = msgspec.structs.replace(self.header, tokens=False)
        seen = finished.keys() | admitted.keys()
        self.requests = len(seen)
        missing = max(self.header.requests, *seen, *torn, 0) - len(seen)
        lost = max(missing, stray) + len(with_media - finished.keys())
        self.gaps = max(self.header.dropped, lost)

    def records(self) -> Iterator[list[Line]]:
        """The lines of the records, about a megabyte at a time."""
        is_record = iter(self._is_record)
        for piece in self._pieces():
            yield [line for line in piece if next(is_record, False)]
        if next(is_record, None) is not None:
            raise refused(self.text.label, "was cut short while kvaudit read it")

    def _pieces(self) -> Iterator[Iterator[Line]]:
        def lines(piece: Piece) -> Iterator[Line]:
            return (Line(self, number, data) for number, data in piece.lines())

        return map(lines, self.text.pieces(_PIECE_BYTES))

    def _head(self, line: Line) -> Head | None:
        """None for a torn line."""
        try:
            return _decode_head(line.data)
        except PARSE_ERRORS as error:
            if _HEADER_FIELD.search(line.data):  # It may follow a torn line, without a line end.
                raise refused(
                    line.location, "a second header. Keep each ledger in its own file"
                ) from None
            if isinstance(error, msgspec.ValidationError):
                raise bad_input(line.location, error) from None
            return None

    def _scope(self, head: Head, line: Line) -> Scope:
        spelled = bytes(head.scope)
        if spelled not in self.scopes:
            try:
                digested = msgspec.json.decode(spelled, type=DigestedScope)
                scope = self.scopes[spelled] = scope_of(digested.fields)
            except PARSE_ERRORS as error:
                raise bad_input(line.location, error) from None
            self.trials[scope] = digested.trials or self.trials.get(scope, [])
            self.plain.update(digested.names)
            if head.salt:
                self.plain[scope.get("salt")] = head.salt
        return self.scopes[spelled]


def _header(text: TextInput) -> Header:
    number, line = next(next(text.pieces(1)).lines())
    try:
        fields = msgspec.json.decode(line, type=dict)
        if type(fields.get("version")) is not int or fields["version"] != VERSION:
            raise Malformed(
                f"this kvaudit reads only ledgers of version {VERSION}. Upgrade kvaudit"
            )
        return msgspec.convert(fields, Header)
    except PARSE_ERRORS as error:
        raise bad_input(Location(text.label, number), error) from None
