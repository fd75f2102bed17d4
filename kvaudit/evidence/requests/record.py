"""Parses one line of a log into a request, and applies `--field` mappings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, cast

import msgspec

from kvaudit.core.errors import InputError
from kvaudit.core.request import Location, Producer, Request, Serving, Tokens, token_array
from kvaudit.files.errors import Malformed
from kvaudit.files.fields import (
    CANONICAL,
    MediaItem,
    ScopeFields,
    Slots,
    conflict,
    media_of,
    scope_of,
    split_digests,
)
from kvaudit.files.objects import NULL, Member, children, is_list_of_numbers, members

_PromptField = Literal["tokens", "prompt_token_ids", "token_ids", "input_ids"]
_PROMPT_FIELDS: tuple[_PromptField, ...] = ("tokens", "prompt_token_ids", "token_ids", "input_ids")

SPELLINGS: Mapping[str, str] = {
    **dict.fromkeys(_PROMPT_FIELDS, "tokens"),
    "output_tokens": "output_tokens",
    **CANONICAL,
    "mm": "mm",
}
"""Maps every accepted field name to its canonical name."""


NOWHERE = "-"
"""The `--field` path with which the operator says that the log has no such field."""
_MAPPABLE = {
    **SPELLINGS,
    **{name: name for name in Producer._fields + Serving._fields},
    "timestamp": "time",
    "status": "status",
    "status_code": "status",
}
_Route = tuple[str, str]
"""A field, and what is left of its path."""
_LISTS = re.compile(rb"\[\s*\[")
_STATUS = re.compile(rb'"?(\d{3})(?:\.0)?"?')


class Record(ScopeFields, total=False):
    tokens: Slots | None
    prompt_token_ids: Slots | None
    token_ids: Slots | None
    input_ids: Slots | None
    output_tokens: Slots | None
    mm: list[MediaItem] | None


class NoTokens(Malformed):
    pass


_decode = msgspec.json.Decoder(Record).decode


def parse_record(
    text: bytes, location: Location, adapter_paths: Mapping[str, str]
) -> tuple[Request, tuple[str, ...]]:
    """Returns the request, and the names of the fields that the line has."""
    record = _decode(text)
    output = record.get("output_tokens") or []
    tokens, digests = _tokens(_prompt(record) + output)
    media = media_of(record.get("mm") or (), len(tokens), whole=True)
    scope = scope_of(record, adapter_paths)
    return Request(tokens, scope, media, digests, len(output), location), tuple(record)


def split_batch(text: bytes) -> list[bytes]:
    """A record for each prompt, if the tokens are a list of lists. Else just the record."""
    pairs = members(text)
    lists = {
        at: msgspec.json.decode(value, type=list[msgspec.Raw])
        for at, (name, value) in enumerate(pairs)
        if SPELLINGS.get(name) in ("tokens", "output_tokens") and _LISTS.match(value)
    }
    if not any(pairs[at][0] in _PROMPT_FIELDS for at in lists):
        return [text]
    count, *others = {len(items) for items in lists.values()}
    outputs = (v for at, (n, v) in enumerate(pairs) if n == "output_tokens" and at not in lists)
    if others or (count > 1 and any(map(is_list_of_numbers, outputs))):
        raise Malformed("in a batch, tokens and output_tokens need one list for each prompt")
    return [
        b"{%b}"
        % b",".join(
            b'"%b":%b' % (name.encode(), lists[at][number] if at in lists else value)
            for at, (name, value) in enumerate(pairs)
            if name in SPELLINGS
        )
        for number in range(count)
    ]


def is_refused(line: bytes, fields: FieldMap, matched: set[str]) -> bool:
    """Whether the line's HTTP status says that the request never reached the cache."""
    given = [value for name, value in members(line) if name in ("status", "status_code")]
    if "status" in fields.paths and (mapped := fields.find("status", line)) is not None:
        matched.add("status")
        given = [mapped]
    codes = [int(code[1]) for value in given if (code := _STATUS.fullmatch(value))]
    # After a timeout (408), or once the client has left (499), the engine may still write pages.
    refusals = [400 <= code < 499 and code != 408 for code in codes]
    return bool(refusals) and all(refusals) and "status" not in fields.absent


def _prompt(record: Record) -> Slots:
    given = {name: slots for name in _PROMPT_FIELDS if (slots := record.get(name)) is not None}
    if not given:
        raise NoTokens(f"no token ids: one of {', '.join(_PROMPT_FIELDS)} is required")
    prompt, *others = given.values()
    if any(other != prompt for other in others):
        raise conflict(given)
    return prompt


def _tokens(slots: Slots) -> tuple[Tokens, dict[int, bytes]]:
    try:
        return token_array(cast("list[int]", slots)), {}
    except (TypeError, OverflowError):
        ids, digests = split_digests(slots)
        return token_array(ids), digests


@dataclass(frozen=True)
class FieldMap:
    paths: dict[str, str]
    """Each field's path. A list index is a step, as in `choices.0.token_ids`."""
    absent: frozenset[str]

    @classmethod
    def of(cls, given: Mapping[str, str]) -> FieldMap:
        paths: dict[str, str] = {}
        for name, spelled in given.items():
            if name not in _MAPPABLE:
                fields = ", ".join(dict.fromkeys(_MAPPABLE.values()))
                raise InputError(f"--field takes FIELD=PATH, where FIELD is one of {fields}")
            field = _MAPPABLE[name]
            path = re.sub(r"\[([0-9]+)\]", r".\1", re.sub(r"\A\$?\.", "", spelled))
            if "" in path.split(".") or (field, path) == ("tokens", NOWHERE):
                raise InputError(f"--field {name}: give a path such as body.choices[0].{name}")
            if paths.setdefault(field, path) != path:
                raise InputError(f"--field gives {field} twice, with different paths")
        absent = frozenset(field for field, path in paths.items() if path == NOWHERE)
        return cls({field: path for field, path in paths.items() if field not in absent}, absent)

    def find(self, field: str, line: bytes) -> msgspec.Raw | None:
        """The value at a mapped field's path."""
        routes = [(field, self.paths[field])]
        found = (value for member in members(line) for _, value in _follow(*member, routes))
        return next(found, None)

    def normalised(self, line: bytes, matched: set[str]) -> bytes:
        """Rewrites the line with only the fields we read, in order. Adds mapped ones to `matched`.

        A mapped value wins over a field with our own name, which a gateway may use for something
        else.
        """
        routes = [route for route in self.paths.items() if route[0] in SPELLINGS]
        found: list[tuple[str, msgspec.Raw, bool]] = []
        for name, value in members(line):
            mapped = [(*each, True) for each in _follow(name, value, routes)]
            found += mapped or [(name, value, False)] * (name in SPELLINGS)
        matched.update(field for field, _, is_mapped in found if is_mapped)
        given = {field for field, value, is_mapped in found if is_mapped and value != NULL}
        own = {name for name, _, is_mapped in found if not is_mapped} - given
        return b"{%b}" % b",".join(
            b'"%b":%b' % (name.encode(), value)
            for name, value, is_mapped in found
            if (name not in own if is_mapped else SPELLINGS[name] not in given)
        )


def _follow(name: str, value: msgspec.Raw, routes: list[_Route]) -> Iterator[Member]:
    """Yields the values that the routes lead to. A name may hold dots, as in OpenTelemetry."""
    yield from ((field, value) for field, path in routes if path == name)
    step = f"{name}."
    if onward := [(field, path[len(step) :]) for field, path in routes if path.startswith(step)]:
        try:
            inside = children(value)
        except msgspec.DecodeError:
            raise Malformed("a --field path leads into a string that is not valid JSON") from None
        for child in inside:
            yield from _follow(*child, onward)
