"""The fields of a record that we do not read, and which of them look like ones that we do.

A map's keys can be tenants or tags. So a nested name is shown only if all of it is made of the
ordinary words below, and no value is ever kept.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

import msgspec

from kvaudit.evidence.requests.record import SPELLINGS
from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.fields import CANONICAL
from kvaudit.files.objects import members


class Family(NamedTuple):
    """Scope fields of which a line needs only one to show that the log records them."""

    field: str
    spellings: frozenset[str]
    sign: bytes
    """A pattern that the name of any near miss holds, in lower case."""
    near_miss: re.Pattern[str]
    """Searched for in a name's words, joined by spaces."""


def _family(fields: tuple[str, ...], sign: bytes, near_miss: str) -> Family:
    spellings = frozenset(name for name, field in CANONICAL.items() if field in fields)
    return Family(fields[0], spellings, sign, re.compile(near_miss))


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
_OTHER_WORDS = """api args attributes auth body cache config configs context ctx data event extra
    gateway header headers http id info input int json kv kwargs llm local message meta metadata
    model name options parameters params path payload prefix prompt req request requests response
    reuse routing sampling session tags task uid value x"""
_OWNERS = frozenset(_OWNER_WORDS.split())
_WORDS = _OWNERS.union(_OTHER_WORDS.split())
_PARTS = (("name",), ("id",), ("path",), ("value",))
_SECRET_MAPS = frozenset({"tag", "tags", "labels"})
_SQUEEZED = {name.replace("_", ""): field for name, field in CANONICAL.items()}
_PLAIN_NAME = re.compile(r"[A-Za-z_]{1,40}[0-9]?")
_DEEPEST = 6


class Stranger(NamedTuple):
    path: str
    """Not safe to print."""
    shown: str
    resembles: str | None
    """The scope field that it is a near miss of."""
    is_faint: bool
    """Whether the likeness counts only in a log that has no scope field at all."""


def strangers(line: bytes) -> list[Stranger]:
    """Those that could say whose request it is."""
    try:
        return list(_among(members(line), ()))
    except PARSE_ERRORS:  # a name that is not UTF-8, in a part that is not otherwise read
        return []


def _among(pairs: list[tuple[str, msgspec.Raw]], above: tuple[str, ...]) -> Iterator[Stranger]:
    for name, value in pairs:
        if not above and name in SPELLINGS:
            continue
        path, start = (*above, name), bytes(memoryview(value)[:2])
        if start[:1] == b"{" and _SECRET_MAPS.intersection(_words(name)):
            if name.lower().endswith("tags") and start != b"{}":
                yield Stranger(".".join(path), _shown(path), "tags", is_faint=True)
        elif start[:1] == b"{" and len(path) < _DEEPEST:
            yield from _among(members(value), path)
        elif start[:1] == b"[" and bytes(memoryview(value)[1:64]).lstrip()[:1] == b"{":
            first = msgspec.json.decode(value, type=list[msgspec.Raw])[0]
            yield from _among([("0", first)], path)
        elif start[:1] in b'"-0123456789' and start != b'""' and (found := _stranger(path)):
            yield found


@lru_cache(maxsize=1 << 12)
def _stranger(path: tuple[str, ...]) -> Stranger | None:
    words = _words(path[-1])
    # `lora: {"name": ...}` is `lora_name`.
    phrase = " ".join(_words(" ".join(path[-2:])) if words in _PARTS else words)
    field = next((each.field for each in FAMILIES if each.near_miss.search(phrase)), None)
    if field == "lora_name":
        field = {"id": "lora_id", "path": "lora_path"}.get(words[-1], field)
    if field:
        return Stranger(".".join(path), _shown(path), field, is_faint=False)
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
