"""Parses the scopes, tokens and media of a request log or a snapshot's index.

A bad value raises one of `errors.PARSE_ERRORS`; the caller adds the file and the line.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, TypedDict, cast

import msgspec

from kvaudit.core.request import Media
from kvaudit.core.scope import FIELDS, Scope, Tags, Value
from kvaudit.files.errors import Malformed
from kvaudit.files.objects import refuse_unclear

CANONICAL = {name: name for name in FIELDS} | {
    "cache_salt": "salt",
    "cache_salt_id": "salt",
    "lora_task_id": "lora_id",
}
_DIGEST_BYTES = 32


class ScopeFields(TypedDict, total=False):
    """Not a Struct, because a dict remembers the order that the fields came in."""

    lora_id: int | str | None
    lora_task_id: int | str | None
    lora_name: str | None
    lora_path: str | None
    salt: int | str | None
    cache_salt: int | str | None
    cache_salt_id: int | str | None
    extra_key: str | None
    tags: dict[str, str | None] | None


class DigestSlot(msgspec.Struct, gc=False):
    digest: str


Slots = list[Annotated[int, msgspec.Meta(ge=0)] | DigestSlot]


class MediaItem(msgspec.Struct, gc=False):
    id: Annotated[str, msgspec.Meta(min_length=1)]
    offset: int
    length: Annotated[int, msgspec.Meta(ge=1)]


_SCOPE = msgspec.json.Decoder(ScopeFields)


def parse_scope(text: bytes) -> Scope:
    """The scope in a JSON object, whose other fields are ignored."""
    fields = _SCOPE.decode(text)
    refuse_unclear(text, tuple(fields))
    return scope_of(fields)


def scope_of(record: ScopeFields, adapter_paths: Mapping[str, str] | None = None) -> Scope:
    """Builds a scope from type-checked fields. Equal scopes share one object."""
    fields: dict[str, Value] = {}
    for spelling, raw in record.items():
        name = CANONICAL.get(spelling)
        if name is None or raw is None:
            continue
        value = _tags(raw) if isinstance(raw, dict) else cast("int | str", raw)
        if fields.setdefault(name, value) != value:
            raise conflict(s for s in record if CANONICAL.get(s) == name)
    if adapter_paths and not fields.get("lora_path"):
        path = adapter_paths.get(record.get("lora_name") or "")
        if path:
            fields["lora_path"] = path
    return _interned(tuple(fields.items()))


def _tags(tags: Mapping[str, str | None]) -> Tags:
    return tuple((name, value) for name, value in tags.items() if value is not None)


@lru_cache(maxsize=1 << 16)
def _interned(fields: tuple[tuple[str, Value], ...]) -> Scope:
    return Scope(fields)


def conflict(spellings: Iterable[str]) -> Malformed:
    return Malformed(
        f"{' and '.join(spellings)} are names for the same field, but have different values"
    )


def parse_tokens(raw: object) -> tuple[list[int], dict[int, bytes]]:
    """`split_digests` for a list that is not type-checked yet."""
    return split_digests(msgspec.convert(raw, Slots))


def split_digests(slots: Slots) -> tuple[list[int], dict[int, bytes]]:
    """The token ids, with 0 in each digest's slot, and the digests by position."""
    ids = cast("list[int]", slots)
    digests: dict[int, bytes] = {}
    try:
        total = sum(ids)  # One quick pass: it raises on a digest, and bounds every id.
    except TypeError:
        digests = {
            position: hex_bytes(slot.digest, "a token's digest", _DIGEST_BYTES)
            for position, slot in enumerate(slots)
            if isinstance(slot, DigestSlot)
        }
        ids = [slot if isinstance(slot, int) else 0 for slot in slots]
        total = sum(ids)
    if total >= 2**64 and max(ids) >= 2**64:
        raise Malformed("a token does not fit in 64 bits")
    return ids, digests


def media_of(items: Sequence[MediaItem], tokens: int, *, whole: bool) -> tuple[Media, ...]:
    """Each item must overlap the first `tokens` tokens. With `whole` it must lie inside them."""
    for number, item in enumerate(items):
        end = item.offset + item.length
        if whole and (item.offset < 0 or end > tokens):
            raise Malformed(f"mm[{number}] reaches outside the tokens")
        if item.offset >= tokens or end <= 0:
            raise Malformed(f"mm[{number}] does not overlap the tokens")
    return tuple(Media(item.id, item.offset, item.length) for item in items)


def hex_bytes(text: str, what: str, size: int | None = None) -> bytes:
    try:
        value = bytes.fromhex(text)
    except ValueError:
        value = b""
    if not value or (size is not None and len(value) != size):
        raise Malformed(f"{what} is not {size} bytes in hex" if size else f"{what} is not hex")
    return value
