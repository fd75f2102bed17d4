"""Parses the lines of one file into requests, and counts what could not be read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import msgspec

from kvaudit.core.request import Location, Request, Serving
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests.producer import (
    PRODUCER_PREFILTER,
    is_named_by_model,
    read_producer,
    with_producer,
)
from kvaudit.evidence.requests.record import FieldMap, NoTokens, parse_record
from kvaudit.evidence.requests.serving import SERVING_PREFILTER, read_serving
from kvaudit.evidence.requests.tally import MOST_NAMES, FileTally, NearMiss, Tally
from kvaudit.evidence.requests.text.body import looks_like_body
from kvaudit.evidence.requests.text.renderer import Tokenizer
from kvaudit.evidence.requests.unread_fields import FIELD_GROUPS, UnreadField, find_unread
from kvaudit.files.compression import line_format
from kvaudit.files.errors import PARSE_ERRORS, Malformed, cause_of, refused
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import LOST_CHARACTER, outline, refuse_huge, refuse_unclear, standardised

_LOWER_CASE = bytes(range(256)).lower()
_LINES_SEARCHED = 16
"""Lines per batch that are searched for unread fields. Later ones must match a prefilter first."""


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading a log."""

    adapter_paths: dict[str, str]
    fields: FieldMap
    skip_bad_lines: bool
    tokenizer: Tokenizer | None = None


class LineParser:
    def __init__(self, file: str, options: ReadOptions) -> None:
        self._file, self._options = file, options
        self._file_tally = FileTally(has_scope=not options.fields.absent.isdisjoint(CANONICAL))
        self.tally = Tally({file: self._file_tally})
        # Groups that need no more searching: a near miss was found, or --field ruled one out.
        self._settled = frozenset(
            group.field for group in FIELD_GROUPS if group.spellings & options.fields.absent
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
            self._file_tally.requests += 1
            yield request

    def _parse_leniently(self, line: bytes, location: Location) -> Request:
        """Retries with non-standard JSON repaired, such as a logprob of -Infinity."""
        try:
            return self._parse(line, location)
        except msgspec.DecodeError:
            if (repaired := standardised(line)) == line:
                raise
        request = self._parse(repaired, location)
        if LOST_CHARACTER in repr((request.scope.fields, request.media)):
            raise Malformed("a scope field or a media id holds half of a surrogate pair")
        return request

    def _parse(self, line: bytes, location: Location) -> Request:
        fields = self._options.fields
        refuse_huge(line)
        text = fields.normalised(line, self.tally.matched) if fields.paths else line
        request, names = parse_record(text, location, self._options.adapter_paths)
        shape = outline(line)
        # Each field has one colon, so an extra colon means a repeated or unread field.
        has_more = text is not line or shape.count(b":") > len(names)
        if has_more:
            refuse_unclear(text, names, shape if text is line else None)

        self._file_tally.has_scope |= not CANONICAL.keys().isdisjoint(names)
        if not has_more:
            return request
        # A list of headers has field names as values, so search all of the line but its numbers.
        words = line.translate(_LOWER_CASE, b"0123456789, ")
        if fields.paths or PRODUCER_PREFILTER.search(words):
            request = self._with_producer(request, line)
        if fields.paths or SERVING_PREFILTER.search(words):
            request = self._with_serving(request, line, location)
        is_sampled = (
            CANONICAL.keys().isdisjoint(names) and self._file_tally.requests < _LINES_SEARCHED
        )
        if is_sampled or self._shows_unread_scope(words, names, request.scope):
            self._note_unread(find_unread(line), request.scope, location.line)
        return request

    def _with_producer(self, request: Request, line: bytes) -> Request:
        fields, adapter_paths = self._options.fields, self._options.adapter_paths
        values = read_producer(line, fields, self.tally.matched)
        request = with_producer(request, values, fields, adapter_paths)
        if is_named_by_model(request.scope, fields):
            self.tally.adapter_from_model = fields.paths["lora_name"]
        return request

    def _with_serving(self, request: Request, line: bytes, location: Location) -> Request:
        serving, odd = read_serving(line, request.scope, self._options.fields, self.tally.matched)
        self.tally.odd = dict.fromkeys(odd, location) | self.tally.odd
        return replace(request, serving=serving)

    def _shows_unread_scope(self, words: bytes, names: tuple[str, ...], scope: Scope) -> bool:
        """Whether a field that the scope lacks is mentioned outside the names that were read."""
        for group in FIELD_GROUPS:
            if group.field not in self._settled and _lacks(scope, group.sufficient):
                own = 0 if self._options.fields.paths else len(group.spellings.intersection(names))
                if len(group.prefilter.findall(words)) > own:
                    return True
        return False

    def _note_unread(self, found: Iterable[UnreadField], scope: Scope, number: int) -> None:
        own, fields = self._file_tally, self._options.fields
        # A salt that is mapped to `tenant` is still not read as a salt.
        mapped = [path for field, path in fields.paths.items() if field not in Serving._fields]
        for path, shown, meant, is_weak, is_in_text in found:
            group = next((each for each in FIELD_GROUPS if meant in each.spellings), None)
            is_accounted_for = meant in fields.absent or (
                group and meant and (group.field in self._ruled_out or not _lacks(scope, meant))
            )
            if is_accounted_for or path in mapped:
                continue
            if meant is None:
                if len(own.other_names) < MOST_NAMES and shown != "*":
                    own.other_names[shown] = None
                continue
            own.near_misses.setdefault(shown, NearMiss(number, meant, is_weak, is_in_text))
            if group and not is_weak:
                self._settled |= {group.field}

    def _reject(self, line: bytes, location: Location, error: BaseException) -> None:
        cause = line_format(line) or cause_of(error)
        if isinstance(error, NoTokens):
            path = self._options.fields.paths.get("tokens")
            cause += f", or --field tokens={path} to match" if path else ", or --field tokens=PATH"
        is_text = isinstance(error, NoTokens) and looks_like_body(standardised(line))
        is_mapped_text = "tokens" in self._options.fields.paths and cause.startswith("tokens: ")
        if (is_text or is_mapped_text) and not self._options.tokenizer:
            cause += ". For OpenAI request bodies, pass --tokenizer NAME_OR_DIR"
        if not self._options.skip_bad_lines:
            raise refused(location, cause) from None
        self._file_tally.skipped += 1
        self._file_tally.first_skipped = self._file_tally.first_skipped or f"{location}: {cause}"
        self._file_tally.has_object |= line.lstrip().startswith(b"{")


def _lacks(scope: Scope, field: str) -> bool:
    """An adapter's name or id is enough, but not for its path: one name can have several paths."""
    if field in ("lora_name", "lora_id"):
        return scope.namespace.adapter is None
    return scope.get(field) is None
