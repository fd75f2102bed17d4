"""Parses the lines of one file into requests, and counts what could not be read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from kvaudit.core.request import Location, Request, Serving
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests.long_prompts import parse_long
from kvaudit.evidence.requests.producer import (
    PRODUCER_PREFILTER,
    is_named_by_model,
    read_producer,
    with_producer,
)
from kvaudit.evidence.requests.record import (
    FieldMap,
    NoTokens,
    is_refused,
    parse_record,
    split_batch,
)
from kvaudit.evidence.requests.serving import SERVING_PREFILTER, read_serving
from kvaudit.evidence.requests.tally import MOST_NAMES, Count, FileTally, NearMiss, Tally
from kvaudit.evidence.requests.text.body import looks_like_body
from kvaudit.evidence.requests.text.renderer import Tokenizer
from kvaudit.evidence.requests.unread_fields import FIELD_GROUPS, UnreadField, find_unread
from kvaudit.files.errors import PARSE_ERRORS, Malformed, cause_of, refused
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import (
    LOST_CHARACTER,
    LOWER_CASE,
    outline,
    refuse_huge,
    refuse_unclear,
    standardised,
)
from kvaudit.files.unsupported import line_format

_LONE_SURROGATE = "a scope field or a media id holds half of a surrogate pair"
_STATUS_4XX = re.compile(rb'"status(?:_code)?"\s*:\s*"?4')
_LINES_SEARCHED = 16
"""Lines per batch that are searched for unread fields. Later ones must match a prefilter first."""


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading a log."""

    adapter_paths: dict[str, str]
    fields: FieldMap
    skip_bad_lines: bool
    tokenizer: Tokenizer | None = None


class _Refused(Malformed):
    """Takes a refused request off the fast path."""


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
                yield from self._other_requests(line, location, error)
                continue
            self._file_tally.requests += 1
            yield request

    def _other_requests(self, line: bytes, location: Location, error: Exception) -> list[Request]:
        """For a line that is not one plain request, as `error` says."""
        if self._skips_refused(line, location):
            return []
        try:
            if (requests := self._batch_or_body(line, location)) is not None:
                return requests
        except PARSE_ERRORS as later:
            error = later
        self._reject(line, location, error)
        return []

    def _batch_or_body(self, line: bytes, location: Location) -> list[Request] | None:
        """The requests of a batch. None if the line is not one."""
        refuse_huge(line)
        fields, standard = self._options.fields, standardised(line)
        text = fields.normalised(standard, self.tally.matched) if fields.paths else standard
        if (records := split_batch(text)) == [text]:
            return None
        first = self._parse(standard, location, records[0])
        if standard != line and LOST_CHARACTER in repr((first.scope.fields, first.media)):
            raise Malformed(_LONE_SURROGATE)
        return self._batch(first, records, location)

    def _batch(self, first: Request, records: list[bytes], location: Location) -> list[Request]:
        """Each record's tokens, with all else from the first request."""
        if len(records) > 1 and first.media:
            raise Malformed("mm cannot be used with several prompts")
        if len(records) > 1:  # one count cannot be shared out among them
            first = replace(first, serving=first.serving._replace(cached_tokens=None))
        others = [parse_record(record, location, {})[0] for record in records[1:]]
        self._file_tally.requests += len(records)
        alike = partial(replace, scope=first.scope, producer=first.producer, serving=first.serving)
        return [first, *map(alike, others)]

    def _skips_refused(self, line: bytes, location: Location) -> bool:
        fields = self._options.fields
        if b'"status' not in line and "status" not in fields.paths:
            return False
        try:
            if not is_refused(standardised(line), fields, self.tally.matched):
                return False
        except PARSE_ERRORS:
            return False
        self._file_tally.has_object = True
        self.tally.refused = self.tally.refused or Count(location)
        self.tally.refused.count += 1
        return True

    def _parse_leniently(self, line: bytes, location: Location) -> Request:
        """Retries with non-standard JSON repaired, such as a logprob of -Infinity."""
        parse = partial(self._parse, location=location)
        if not self._options.tokenizer and (request := parse_long(line, parse)):
            return request
        try:
            return self._parse(line, location)
        except msgspec.DecodeError:
            if (repaired := standardised(line)) == line:
                raise
        request = self._parse(repaired, location)
        if LOST_CHARACTER in repr((request.scope.fields, request.media)):
            raise Malformed(_LONE_SURROGATE)
        return request

    def _parse(self, line: bytes, location: Location, text: bytes | None = None) -> Request:
        """`text` is the record to read in place of the line's own."""
        fields = self._options.fields
        refuse_huge(line)
        text = text or (fields.normalised(line, self.tally.matched) if fields.paths else line)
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
        words = line.translate(LOWER_CASE, b"0123456789, ")
        has_status = "status" in fields.paths or (b'"status' in words and _has_4xx(line))
        if has_status and is_refused(line, fields, self.tally.matched):
            raise _Refused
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
        serving, invalid = read_serving(
            line, request.scope, self._options.fields, self.tally.matched
        )
        self.tally.invalid = dict.fromkeys(invalid, location) | self.tally.invalid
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


def _has_4xx(line: bytes) -> bool:
    # One letter is found far faster than a pattern, so the search skips a list of tokens.
    return _STATUS_4XX.search(line, line.find(b"u") - len(b'"stat')) is not None


def _lacks(scope: Scope, field: str) -> bool:
    """An adapter's name or id is enough, but not for its path: one name can have several paths."""
    if field in ("lora_name", "lora_id"):
        return scope.namespace.adapter is None
    return scope.get(field) is None
