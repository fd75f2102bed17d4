"""Turns an engine's own log into the records of an ordinary request log."""

from __future__ import annotations

import ast
import json
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvaudit.evidence.requests.record import FieldMap
from kvaudit.files.errors import PARSE_ERRORS, CutShort, Malformed
from kvaudit.files.limits import MAX_LINE_BYTES
from kvaudit.files.objects import refuse_huge, standardised
from kvaudit.files.text import Piece

_HELD_BYTES = 64 << 20
"""How much is held back, so that a request's later lines can still add to it."""
_RECORD_BYTES = 1 << 10
_COLOURS = re.compile(rb"\x1b\[[\d;]*m")
_DOCKER = b'{"log":"'
_LOOKS_LIKE_A_REQUEST = re.compile(rb'_ids(?:: |=)\[|"(?:tokens|\w+_ids|messages|prompt)" ?:')

UNREADABLE = "Lines of requests that are cut short or in an unknown format"
NOT_ONLY_TOKENS = "Requests with media, embeddings or a session, which the log does not show"
_NO_REQUEST = "Server logs without a request. Start the engine with request logging on"


@dataclass(repr=False, eq=False)
class Logged:
    """One request, as far as its lines have shown it."""

    line: int
    tokens: bytes | None = None
    """As JSON. A request without any claims no key."""
    record: dict[str, Any] = field(default_factory=dict)
    """Its other fields, under the names that a request log has for them."""
    unknown: set[str] = field(default_factory=set)
    """The scope's fields that the log does not show."""
    gaps: set[str] = field(default_factory=set)
    """Each is a doubt: a kind of request, and then perhaps a sentence of advice."""
    source: Any = None
    """What the engine logged, for `--field` paths to lead into."""


class LogReader(ABC):
    """Reads one file of an engine's log."""

    @abstractmethod
    def read(self, number: int, line: bytes) -> list[Logged] | None:
        """The requests that start on this line. None if the line is not the engine's.

        A later line may change them. A broken line raises one of `PARSE_ERRORS`.
        """

    @abstractmethod
    def finish(self) -> list[Logged]:
        """Called after the last line. Returns the gaps that only the whole file shows."""


class Rewritten(NamedTuple):
    piece: Piece
    unknown: dict[int, frozenset[str]]
    """By line."""
    gaps: list[tuple[str, int]]
    """Each with its line."""


class _DockerLines:
    """Unwraps the lines of Docker's json-file driver, which cuts a long one into several."""

    def __init__(self) -> None:
        self.unended: dict[str, tuple[int, bytes]] = {}
        """For stdout and stderr, the start of a line, with its number."""

    def of(self, piece: Piece) -> Iterator[tuple[int, bytes]]:
        """Other lines, and damaged ones, come out as they are."""
        for number, line in piece.lines():
            try:
                entry = json.loads(line) if line.startswith(_DOCKER) else {}
                stream, text = str(entry["stream"]), str(entry["log"]).encode()
            except (*PARSE_ERRORS, KeyError):
                yield number, line
                continue
            first, start = self.unended.pop(stream, (number, b""))
            if text.endswith(b"\n") or len(start) > MAX_LINE_BYTES:
                yield first, start + text
            else:
                self.unended[stream] = first, start + text


def is_engine_log(start: Piece, readers: Sequence[type[LogReader]]) -> bool:
    """JSON Lines are known by their first line, so that a prompt in them cannot change the kind."""
    for _, line in _DockerLines().of(start):
        plain = _COLOURS.sub(b"", line).strip()
        with suppress(*PARSE_ERRORS):
            if any(reader().read(0, plain) is not None for reader in readers):
                return True
        if plain.startswith(b"{"):
            break
    return False


def rewritten(
    pieces: Iterable[Piece], readers: Sequence[type[LogReader]], fields: FieldMap, file: str
) -> Iterator[Rewritten]:
    for group in _held_back(pieces, [reader() for reader in readers]):
        claiming = [each for each in group if each.tokens]
        data = b"".join(_record(each, fields) for each in claiming)
        yield Rewritten(
            Piece(file, group[0].line, data, [each.line for each in claiming]),
            {each.line: frozenset(each.unknown) for each in claiming if each.unknown},
            [(gap, each.line) for each in group for gap in sorted(each.gaps)],
        )


def _held_back(pieces: Iterable[Piece], readers: list[LogReader]) -> Iterator[list[Logged]]:
    """Each piece's requests, in the order of their arrival."""
    held: deque[tuple[list[Logged], int]] = deque()
    total, cut, lines = 0, None, _DockerLines()
    try:
        for piece in pieces:
            if group := [each for line in lines.of(piece) for each in _read(*line, readers)]:
                size = len(piece.data) + _RECORD_BYTES * len(group)
                held.append((group, size))
                total += size
            while total > _HELD_BYTES and len(held) > 2:
                total -= held[0][1]
                yield held.popleft()[0]
    except CutShort as error:
        cut = error
    last = [each for line in lines.unended.values() for each in _read(*line, readers)]
    last += [each for reader in readers for each in reader.finish()]
    yield from (group for group, _ in held)
    if last or not held:
        yield last or [Logged(0, gaps={_NO_REQUEST})]
    if cut:
        raise cut


def _read(number: int, line: bytes, readers: list[LogReader]) -> list[Logged]:
    line = _COLOURS.sub(b"", line).strip()
    try:
        refuse_huge(line)
        for reader in readers:
            if (found := reader.read(number, line)) is not None:
                return found
        if not (_DOCKER in line or _LOOKS_LIKE_A_REQUEST.search(line)):
            return []
    except PARSE_ERRORS:
        pass
    return [Logged(number, gaps={UNREADABLE})]


def _record(request: Logged, fields: FieldMap) -> bytes:
    source = standardised(json.dumps(request.source or {}).encode()) if fields.paths else b""
    found = ((path, fields.find(name, source)) for name, path in fields.paths.items())
    mapped = {path: json.loads(bytes(value)) for path, value in found if value is not None}
    others = json.dumps({"salt": None} | request.record | mapped).encode()
    return b'{"tokens":%b,%b\n' % (request.tokens or b"", others[1:])


def call_arguments(text: str) -> dict[str, Any]:
    """Reads `a=1, b=Name(c='x')` as Python prints it, without running it. A call becomes a dict."""
    source = f"f({text})"
    try:
        call = ast.parse(source, mode="eval").body
    except (SyntaxError, MemoryError):
        raise Malformed("not a Python literal") from None
    is_whole = isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
    if not is_whole or call.end_col_offset != len(source.encode()):
        raise Malformed("not a Python literal")
    arguments: dict[str, Any] = _value(call)
    return arguments


def _value(node: ast.expr | None) -> Any:
    """A value that JSON cannot hold becomes `{}`, which no field takes for absent."""
    match node:
        case ast.Constant(value=None | str() | int() | float() as value):
            return value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            return {str(_value(k)): _value(v) for k, v in zip(keys, values, strict=True)}
        case ast.Call(keywords=keywords):
            if len({each.arg for each in keywords}) < len(keywords):
                raise Malformed("a field is given twice")
            return {each.arg: _value(each.value) for each in keywords}
        case ast.BinOp(left=ast.List() as start, right=ast.List() as end):
            return [*_value(start), "...", *_value(end)]
    return {}
