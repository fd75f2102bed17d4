"""One request, from a record that spells its fields as we do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, cast

import msgspec

from kvaudit.core.request import Location, Request, Tokens, token_array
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

_PromptField = Literal["tokens", "prompt_token_ids", "token_ids", "input_ids"]
_PROMPT_FIELDS: tuple[_PromptField, ...] = ("tokens", "prompt_token_ids", "token_ids", "input_ids")

SPELLINGS: Mapping[str, str] = {
    **dict.fromkeys(_PROMPT_FIELDS, "tokens"),
    "output_tokens": "output_tokens",
    **CANONICAL,
    "mm": "mm",
}
"""Every name that is read, and the field that it stands for."""


class Record(ScopeFields, total=False):
    tokens: Slots | None
    prompt_token_ids: Slots | None
    token_ids: Slots | None
    input_ids: Slots | None
    output_tokens: Slots | None
    mm: list[MediaItem] | None


class NoTokens(Malformed):
    pass


decode_record = msgspec.json.Decoder(Record).decode


def request_of(record: Record, location: Location, adapter_paths: Mapping[str, str]) -> Request:
    prompt, output = _prompt(record), record.get("output_tokens") or []
    tokens, digests = _tokens(prompt + output if output else prompt)
    media = media_of(record.get("mm") or (), len(tokens), whole=True)
    return Request(tokens, scope_of(record, adapter_paths), media, digests, len(output), location)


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
