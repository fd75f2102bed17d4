"""Finds fields that kvaudit does not read but that look like a salt, an adapter or a tenant.

The keys of a nested object can be tenant names or tags. So a nested name is printed only if it is
made of the ordinary words below, and values are never kept.
"""

from __future__ import annotations

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

import msgspec

from kvaudit.evidence.requests.record import SPELLINGS
from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import (
    Steps,
    children,
    descendants,
    first_byte,
    is_list_of_numbers,
    members,
)


class FieldGroup(NamedTuple):
    """Related scope fields. If a line has one of them, the log records that group."""

    field: str
    spellings: frozenset[str]
    sufficient: str
    """If a scope has this field, it needs no other field of the group."""
    prefilter: re.Pattern[bytes]
    """Matches the lower-case name of every near miss. A cheap test for a whole line."""
    near_miss: re.Pattern[str]
    """Matched against a name's words, joined by spaces."""


def _group(fields: tuple[str, ...], prefilter: bytes, near_miss: str) -> FieldGroup:
    spellings = frozenset(name for name, field in CANONICAL.items() if field in fields)
    return FieldGroup(
        fields[0], spellings, fields[-1], re.compile(prefilter), re.compile(near_miss)
    )


FIELD_GROUPS = (
    _group(("salt",), b"salt", r"salt(?:id|s)?\b"),
    _group(
        ("lora_name", "lora_id", "lora_path"),
        b"lora|adapter",
        r"\b(?:lora|adapter)s? ?(?:(?:request|int|task|local) ?)*(?:name|id|path|uid)?$",
    ),
    _group(("extra_key",), b"extra[_.-]?key", r"\bextra ?key$"),
)

_OWNER_WORDS = """account adapter client customer group isolation key lora namespace ns org
    organization owner partition project salt scope team tenant user workspace"""
_OTHER_WORDS = """api args array attributes auth body cache config configs content context ctx data
    event extra gateway header headers http id info input int json kv kwargs labels llm local log
    message meta metadata model msg name options parameters params path payload post prefix prompt
    query req request requests response reuse routing sampling session string tags task text uid
    url value values x"""
_OWNERS = frozenset(_OWNER_WORDS.split())
_WORDS = _OWNERS.union(_OTHER_WORDS.split())
_PARTS = (("name",), ("id",), ("path",))
_WRAPPERS = frozenset({"array", "int", "long", "string", "value", "values"})
"""The words with which OpenTelemetry and Avro wrap a value."""
_SECRET_MAPS = frozenset({"tag", "tags", "labels"})
_WITHOUT_UNDERSCORES = {name.replace("_", ""): field for name, field in CANONICAL.items()}
_PLAIN_NAME = re.compile(r"[A-Za-z_]{1,40}[0-9]?")

CLIENT_TEXT = frozenset(
    {"arguments", "choices", "completion", "documents", "logprobs", "messages", "prompt", "tools"}
)
"""These fields hold the client's or the model's text, where the word salt means nothing."""

_PROSE = CLIENT_TEXT | {"content", "input", "text"}
"""The added names hold a prompt, unless they hold JSON, such as a body that a proxy logged."""

_ANY_PREFILTER = re.compile(
    b"|".join(group.prefilter.pattern for group in FIELD_GROUPS), re.IGNORECASE
)
# As in a URL's query, a header's line, or a Python literal.
_ASSIGNMENT = re.compile(
    rb"((?:cache[_-]?|\b)salt|lora[_-]?(?:name|path|id)|extra[_-]?key)[\\\"']* ?[:=] ?[\\\"']*"
    rb"(?!None|null)[\w/.%]",
    re.IGNORECASE,
)


class UnreadField(NamedTuple):
    path: str
    """Not safe to print."""
    shown: str
    resembles: str | None
    """The scope field that its name resembles, if any."""
    is_weak: bool
    """A weak match counts only in a log that has no scope field at all."""
    is_in_text: bool = False
    """Whether the field is inside a longer string, where `--field` cannot read it."""


def find_unread(line: bytes) -> list[UnreadField]:
    """The line's unread fields that could identify a tenant or an adapter."""
    try:
        unread = [member for member in members(line) if member[0] not in SPELLINGS]
    except PARSE_ERRORS:  # a name that is not UTF-8, in a part that is not otherwise read
        return []
    found = (_classify(path, value) for path, value in descendants(unread, _may_hold_scope))
    return list(filter(None, found))


def _may_hold_scope(path: Steps, value: msgspec.Raw) -> bool:
    if path[-1] in CLIENT_TEXT and (first_byte(value) != b"{" or path[-1] != "prompt"):
        return False
    is_later_item = path[-1].isdecimal() and path[-1] != "0"
    return not is_later_item or _ANY_PREFILTER.search(value) is not None


def _classify(path: Steps, value: msgspec.Raw) -> UnreadField | None:
    start = bytes(memoryview(value)[:2])
    if start[:1] == b"{" and start != b"{}" and _words(path[-1])[-1:] == ("tags",):
        return UnreadField(".".join(path), _shown(path), "tags", is_weak=True)
    if is_list_of_numbers(value):
        found = _classify_name((*path, "0"))
        return found if found and not found.is_weak else None
    if start[:1] not in b'"-0123456789' or start == b'""':
        return None
    is_text = start not in (b'"{', b'"[') or not _holds_json(value)
    if is_text and _PROSE.isdisjoint(path) and (match := _ASSIGNMENT.search(value)):
        field = _WITHOUT_UNDERSCORES[re.sub("[_-]", "", match[1].decode().lower())]
        return UnreadField(".".join(path), _shown(path), field, is_weak=False, is_in_text=True)
    return _classify_name(path) if is_text else None


def _holds_json(value: msgspec.Raw) -> bool:
    try:
        return bool(children(value))
    except PARSE_ERRORS:
        return False


@lru_cache(maxsize=1 << 12)
def _classify_name(path: tuple[str, ...]) -> UnreadField | None:
    named = [step for step in path if not _WRAPPERS.issuperset(_words(step))] or path
    words = _words(named[-1])
    # `lora: {"name": ...}` is `lora_name`.
    phrase = " ".join(_words(" ".join(named[-2:])) if words in _PARTS else words)
    field = next((each.field for each in FIELD_GROUPS if each.near_miss.search(phrase)), None)
    if field == "lora_name":
        field = {"id": "lora_id", "path": "lora_path"}.get(words[-1], field)
    if field:
        return UnreadField(".".join(path), _shown(path), field, is_weak=False)
    if any(_SECRET_MAPS.intersection(_words(step)) for step in path[:-1]):
        return None
    if close := get_close_matches("".join(words), _WITHOUT_UNDERSCORES, 1, 0.85):
        return UnreadField(
            ".".join(path), _shown(path), _WITHOUT_UNDERSCORES[close[0]], is_weak=True
        )
    if len(path) == 1 or _OWNERS.intersection(phrase.split()):
        return UnreadField(".".join(path), _shown(path), None, is_weak=True)
    return None


def names_an_owner(shown: str) -> bool:
    return not _OWNERS.isdisjoint(_words(shown))


def _words(name: str) -> tuple[str, ...]:
    name = name.replace("LoRA", "Lora")
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


def _shown(path: tuple[str, ...]) -> str:
    def is_ordinary(name: str) -> bool:
        return bool(re.fullmatch(r"[A-Za-z_.-]{1,60}", name)) and _WORDS.issuperset(_words(name))

    first, *rest = path
    steps = [first if _PLAIN_NAME.fullmatch(first) or is_ordinary(first) else "*"]
    return ".".join(steps + [name if name == "0" or is_ordinary(name) else "*" for name in rest])
