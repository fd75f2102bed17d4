"""From the lines of one file to requests, with a tally of what was not read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from re import Pattern

import msgspec

from kvaudit.core.request import Location, Request
from kvaudit.evidence.requests.mapping import FieldMap
from kvaudit.evidence.requests.record import NoTokens, parse_record
from kvaudit.evidence.requests.strangers import FAMILIES, Stranger, strangers
from kvaudit.evidence.requests.tally import MOST_NAMES, FileTally, NearMiss, Tally
from kvaudit.evidence.requests.text.body import looks_like_body
from kvaudit.evidence.requests.text.tokenizer import Tokenizer
from kvaudit.files.errors import PARSE_ERRORS, Malformed, cause_of, refused
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import LOST_CHARACTER, outline, refuse_huge, refuse_unclear, standardised

_LINES_SURVEYED = 16
"""Of each batch. The others are surveyed only if they show a sign of a near miss."""


@dataclass(frozen=True)
class Reading:
    """How a log is to be read."""

    adapter_paths: dict[str, str]
    fields: FieldMap
    skip_bad_lines: bool
    tokenizer: Tokenizer | None = None


class LineParser:
    def __init__(self, file: str, reading: Reading) -> None:
        self._file, self._reading = file, reading
        self._own = FileTally(has_scope=not reading.fields.absent.isdisjoint(CANONICAL))
        self.tally = Tally({file: self._own})
        # Families that need no more looking for: a near miss is known, or ruled out.
        self._settled = frozenset(
            family.field for family in FAMILIES if family.spellings & reading.fields.absent
        )
        self._ruled_out = self._settled

    def requests(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[Request]:
        for number, line in lines:
            location = Location(self._file, number)
            try:
                request = self._parse_leniently(line, location)
            except PARSE_ERRORS as error:
                self._reject(line, location, error)
                continue
            self._own.requests += 1
            yield request

    def _parse_leniently(self, line: bytes, location: Location) -> Request:
        """A logprob of -Infinity, in a field that we do not read, is no reason to lose a line."""
        try:
            return self._parse(line, location)
        except msgspec.DecodeError:
            if (mended := standardised(line)) == line:
                raise
        request = self._parse(mended, location)
        if LOST_CHARACTER in repr((request.scope.fields, request.media)):
            raise Malformed("a scope field or a media id holds half of a surrogate pair")
        return request

    def _parse(self, line: bytes, location: Location) -> Request:
        fields = self._reading.fields
        refuse_huge(line)
        text = fields.respelled(line, self.tally.matched) if fields.paths else line
        request, names = parse_record(text, location, self._reading.adapter_paths)
        shape = outline(line)
        # Each name has a colon. With none to spare, no field is repeated and none is ignored.
        has_more = text is not line or shape.count(b":") > len(names)
        if has_more:
            refuse_unclear(text, names, shape if text is line else None)

        has_scope, signs = _sought(names, self._settled)
        self._own.has_scope |= has_scope
        is_sampled = not has_scope and self._own.requests < _LINES_SURVEYED
        if has_more and (is_sampled or (signs and signs.search(shape))):
            self._survey(line, names, location.line)
        return request

    def _survey(self, line: bytes, names: tuple[str, ...], number: int) -> None:
        self._weigh(strangers(line), names, number)

    def _weigh(self, found: Iterable[Stranger], names: tuple[str, ...], number: int) -> None:
        own, fields = self._own, self._reading.fields
        for path, shown, meant, is_faint in found:
            family = next((each for each in FAMILIES if meant in each.spellings), None)
            is_accounted_for = meant in fields.absent or (
                family and (family.field in self._ruled_out or family.spellings & set(names))
            )
            if is_accounted_for or path in fields.paths.values():
                continue
            if meant is None:
                if len(own.other_names) < MOST_NAMES and shown != "*":
                    own.other_names[shown] = None
                continue
            own.near_misses.setdefault(shown, NearMiss(number, meant, is_faint))
            if family and not is_faint:
                self._settled |= {family.field}

    def _reject(self, line: bytes, location: Location, error: BaseException) -> None:
        cause = cause_of(error)
        if isinstance(error, NoTokens):
            path = self._reading.fields.paths.get("tokens")
            cause += f", or --field tokens={path} to match" if path else ", or --field tokens=PATH"
        is_text = isinstance(error, NoTokens) and looks_like_body(standardised(line))
        is_mapped_text = "tokens" in self._reading.fields.paths and cause.startswith("tokens: ")
        if (is_text or is_mapped_text) and not self._reading.tokenizer:
            cause += ". For OpenAI request bodies, pass --tokenizer NAME_OR_DIR"
        if not self._reading.skip_bad_lines:
            raise refused(location, cause) from None
        self._own.skipped += 1
        self._own.first_skipped = self._own.first_skipped or f"{location}: {cause}"
        self._own.has_object |= line.lstrip().startswith(b"{")


@lru_cache(maxsize=1 << 10)
def _sought(names: tuple[str, ...], settled: frozenset[str]) -> tuple[bool, Pattern[bytes] | None]:
    """Whether a record with these names has a scope field, and the signs of those that it lacks."""
    lacking = (f for f in FAMILIES if f.field not in settled and f.spellings.isdisjoint(names))
    signs = b"|".join(family.sign for family in lacking)
    pattern = re.compile(rb'(?:%b)[^"]{0,40}":' % signs) if signs else None
    return any(name in CANONICAL for name in names), pattern
