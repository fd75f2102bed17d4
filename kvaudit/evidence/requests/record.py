"""One request, from a record that spells its fields as we do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, cast

import msgspec
import numpy as np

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


class _Unparsed(ScopeFields, total=False):
    tokens: msgspec.Raw
    prompt_token_ids: msgspec.Raw
    token_ids: msgspec.Raw
    input_ids: msgspec.Raw
    output_tokens: Slots | None
    mm: list[MediaItem] | None


_LONG_LINE = 2048
_decode = msgspec.json.Decoder(Record).decode
_decode_but_prompt = msgspec.json.Decoder(_Unparsed).decode


def parse_record(
    text: bytes, location: Location, adapter_paths: Mapping[str, str]
) -> tuple[Request, tuple[str, ...]]:
    """The request, and the names that the record has."""
    unparsed = _decode_but_prompt(text) if len(text) > _LONG_LINE else _Unparsed()
    prompt = _plain_prompt(unparsed)
    record = _decode(text) if prompt is None else cast("Record", unparsed)
    output = record.get("output_tokens") or []
    tokens, digests = _tokens(_prompt(record) + output if prompt is None else output)
    if prompt is not None:
        tokens = np.concatenate((prompt, tokens))
        digests = {len(prompt) + position: digest for position, digest in digests.items()}
    media = media_of(record.get("mm") or (), len(tokens), whole=True)
    scope = scope_of(record, adapter_paths)
    return Request(tokens, scope, media, digests, len(output), location), tuple(record)


def _plain_prompt(record: _Unparsed) -> Tokens | None:
    """Twice as fast as making an object of each token. None unless all are 32-bit integers."""
    given = [bytes(record[name]) for name in _PROMPT_FIELDS if name in record]
    if len(given) != 1 or given[0].translate(None, b"0123456789, ") != b"[]":
        return None
    numbers = given[0][1:-1].strip()
    tokens = np.fromstring(numbers, np.uint64, sep=",") if numbers else None
    return tokens.astype(np.uint32) if tokens is not None and tokens.max() < 2**32 else None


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
