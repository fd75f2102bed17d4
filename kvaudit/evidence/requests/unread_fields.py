"""The fields of a record that we do not read, and which of them look like ones that we do.

A map's keys can be tenants or tags. So a nested name is shown only if all of it is made of the
ordinary words below, and no value is ever kept.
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


class Family(NamedTuple):
    """Scope fields of which a line needs only one to show that the log records them."""

    field: str
    spellings: frozenset[str]
    last: str
    """If a scope has this field, it needs no other of the family."""
    sign: re.Pattern[bytes]
    """A pattern that the name of any near miss holds, in lower case."""
    near_miss: re.Pattern[str]
    """Searched for in a name's words, joined by spaces."""


def _family(fields: tuple[str, ...], sign: bytes, near_miss: str) -> Family:
    spellings = frozenset(name for name, field in CANONICAL.items() if field in fields)
    return Family(fields[0], spellings, fields[-1], re.compile(sign), re.compile(near_miss))


FAMILIES = (
    _family(("salt",), b"salt", r"salt(?:id|s)?\b"),
    _family(
        ("lora_name", "lora_id", "lora_path"),
        b"lora|adapter",
        r"\b(?:lora|adapter)s? ?(?:(?:request|int|task|local) ?)*(?:name|id|path|uid)?$",
    ),
    _family(("extra_key",), b"extra[_.-]?key", r"\bextra ?key$"),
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
_SQUEEZED = {name.replace("_", ""): field for name, field in CANONICAL.items()}
_PLAIN_NAME = re.compile(r"[A-Za-z_]{1,40}[0-9]?")

CLIENT_TEXT = frozenset(
    {"arguments", "choices", "completion", "documents", "logprobs", "messages", "prompt", "tools"}
)
"""All under these names is a client's or the model's own words, and may well speak of salt."""

_PROSE = CLIENT_TEXT | {"content", "input", "text"}
"""The last three hold a prompt, unless they hold JSON, as a proxy's record of a body does."""

_ANY_SIGN = re.compile(b"|".join(family.sign.pattern for family in FAMILIES), re.IGNORECASE)
# As in a URL's query, a header's line, or a Python literal.
_ASSIGNMENT = re.compile(
    rb"((?:cache[_-]?|\b)salt|lora[_-]?(?:name|path|id)|extra[_-]?key)[\\\"']* ?[:=] ?[\\\"']*"
    rb"(?!None|null)[\w/.%]",
    re.IGNORECASE,
)


class Stranger(NamedTuple):
    path: str
    """Not safe to print."""
    shown: str
    resembles: str | None
    """The scope field that it is a near miss of."""
    is_faint: bool
    """Whether the likeness counts only in a log that has no scope field at all."""
    is_in_text: bool = False
    """Whether the field is only a part of the value, so that no `--field` can read it."""


def strangers(line: bytes) -> list[Stranger]:
    """Those that could say whose request it is."""
    try:
        unread = [member for member in members(line) if member[0] not in SPELLINGS]
    except PARSE_ERRORS:  # a name that is not UTF-8, in a part that is not otherwise read
        return []
    found = (_judge(path, value) for path, value in descendants(unread, _may_hold_scope))
    return list(filter(None, found))


def _may_hold_scope(path: Steps, value: msgspec.Raw) -> bool:
    if path[-1] in CLIENT_TEXT and (first_byte(value) != b"{" or path[-1] != "prompt"):
        return False
    is_later_item = path[-1].isdecimal() and path[-1] != "0"
    return not is_later_item or _ANY_SIGN.search(value) is not None


def _judge(path: Steps, value: msgspec.Raw) -> Stranger | None:
    start = bytes(memoryview(value)[:2])
    if start[:1] == b"{" and start != b"{}" and _words(path[-1])[-1:] == ("tags",):
        return Stranger(".".join(path), _shown(path), "tags", is_faint=True)
    if is_list_of_numbers(value):
        found = _stranger((*path, "0"))
        return found if found and not found.is_faint else None
    if start[:1] not in b'"-0123456789' or start == b'""':
        return None
    is_text = start not in (b'"{', b'"[') or not _holds_json(value)
    if is_text and _PROSE.isdisjoint(path) and (match := _ASSIGNMENT.search(value)):
        field = _SQUEEZED[re.sub("[_-]", "", match[1].decode().lower())]
        return Stranger(".".join(path), _shown(path), field, is_faint=False, is_in_text=True)
    return _stranger(path) if is_text else None


def _holds_json(value: msgspec.Raw) -> bool:
    try:
        return bool(children(value))
    except PARSE_ERRORS:
        return False


@lru_cache(maxsize=1 << 12)
def _stranger(path: tuple[str, ...]) -> Stranger | None:
    named = [step for step in path if not _WRAPPERS.issuperset(_words(step))] or path
    words = _words(named[-1])
    # `lora: {"name": ...}` is `lora_name`.
    phrase = " ".join(_words(" ".join(named[-2:])) if words in _PARTS else words)
    field = next((each.field for each in FAMILIES if each.near_miss.search(phrase)), None)
    if field == "lora_name":
        field = {"id": "lora_id", "path": "lora_path"}.get(words[-1], field)
    if field:
        return Stranger(".".join(path), _shown(path), field, is_faint=False)
    if any(_SECRET_MAPS.intersection(_words(step)) for step in path[:-1]):
        return None
    if close := get_close_matches("".join(words), _SQUEEZED, 1, 0.85):
        return Stranger(".".join(path), _shown(path), _SQUEEZED[close[0]], is_faint=True)
    if len(path) == 1 or _OWNERS.intersection(phrase.split()):
        return Stranger(".".join(path), _shown(path), None, is_faint=True)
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
