"""From the lines of one file to requests, with a tally of what was not read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from kvaudit.core.request import Location, Request
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests.producer import SIGN as PRODUCER_SIGN
from kvaudit.evidence.requests.producer import is_named_by_model, read_producer, with_producer
from kvaudit.evidence.requests.record import FieldMap, NoTokens, parse_record
from kvaudit.evidence.requests.tally import MOST_NAMES, FileTally, NearMiss, Tally
from kvaudit.evidence.requests.text.body import looks_like_body
from kvaudit.evidence.requests.text.renderer import Tokenizer
from kvaudit.evidence.requests.unread_fields import FAMILIES, Stranger, strangers
from kvaudit.files.compression import line_format
from kvaudit.files.errors import PARSE_ERRORS, Malformed, cause_of, refused
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import LOST_CHARACTER, outline, refuse_huge, refuse_unclear, standardised

_LOWER_CASE = bytes(range(256)).lower()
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

        self._own.has_scope |= not CANONICAL.keys().isdisjoint(names)
        if not has_more:
            return request
        # Headers hold a field's name as a value, so the whole line is searched, less its numbers.
        words = line.translate(_LOWER_CASE, b"0123456789, ")
        if fields.paths or PRODUCER_SIGN.search(words):
            request = self._with_producer(request, line)
        is_sampled = CANONICAL.keys().isdisjoint(names) and self._own.requests < _LINES_SURVEYED
        if is_sampled or self._shows_unread_scope(words, names, request.scope):
            self._weigh(strangers(line), request.scope, location.line)
        return request

    def _with_producer(self, request: Request, line: bytes) -> Request:
        fields, adapter_paths = self._reading.fields, self._reading.adapter_paths
        values = read_producer(line, fields, self.tally.matched)
        request = with_producer(request, values, fields, adapter_paths)
        if is_named_by_model(request.scope, fields):
            self.tally.adapter_from_model = fields.paths["lora_name"]
        return request

    def _shows_unread_scope(self, words: bytes, names: tuple[str, ...], scope: Scope) -> bool:
        """Whether a field that the scope lacks is mentioned outside the names that were read."""
        for family in FAMILIES:
            if family.field not in self._settled and _lacks(scope, family.last):
                own = 0 if self._reading.fields.paths else len(family.spellings.intersection(names))
                if len(family.sign.findall(words)) > own:
                    return True
        return False

    def _weigh(self, found: Iterable[Stranger], scope: Scope, number: int) -> None:
        own, fields = self._own, self._reading.fields
        for path, shown, meant, is_faint, is_in_text in found:
            family = next((each for each in FAMILIES if meant in each.spellings), None)
            is_accounted_for = meant in fields.absent or (
                family and meant and (family.field in self._ruled_out or not _lacks(scope, meant))
            )
            if is_accounted_for or path in fields.paths.values():
                continue
            if meant is None:
                if len(own.other_names) < MOST_NAMES and shown != "*":
                    own.other_names[shown] = None
                continue
            own.near_misses.setdefault(shown, NearMiss(number, meant, is_faint, is_in_text))
            if family and not is_faint:
                self._settled |= {family.field}

    def _reject(self, line: bytes, location: Location, error: BaseException) -> None:
        cause = line_format(line) or cause_of(error)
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


def _lacks(scope: Scope, field: str) -> bool:
    """Any adapter field stands for the others, except the path: one name can have several."""
    if field in ("lora_name", "lora_id"):
        return scope.namespace.adapter is None
    return scope.get(field) is None
