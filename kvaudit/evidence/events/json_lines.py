"""Turns the batches that a subscriber saved as JSON lines back into the engine's msgpack."""

from __future__ import annotations

import base64
import json
import re
from typing import Any

import msgpack

from kvaudit.files.errors import PARSE_ERRORS

START = re.compile(
    rb'(?m)^[ \t]*[\[{].*?"(?:BlockStored|BlockRemoved|AllBlocksCleared)"'
    rb'|\A\s*(?:\[\s*[\d.e+]+\s*,\s*\[|\{\s*"ts"\s*:[^,]+,\s*"events")'
)
IN_ONE_ARRAY = re.compile(
    rb'\s*\[\s*(?:\[\s*[\d.e+]+\s*,\s*\[|\{\s*"(?:ts|events)"\s*:'
    rb'|(?:\[|\{\s*"type"\s*:)\s*"(?:BlockStored|BlockRemoved|AllBlocksCleared)")'
)
_HEX = re.compile(r"(?:[0-9a-fA-F]{32}){1,2}")
_DIGEST = re.compile(r"[A-Za-z0-9+/]{43}=")
_BYTES_AT = {"block_hashes": 1, "parent_block_hash": 2, "extra_keys": 8}
"""The fields that may hold bytes, and their places in an event that is an array."""


def as_msgpack(line: bytes) -> bytes:
    """Empty if the line is neither a batch nor an event. No reader takes that for a batch."""
    try:
        match json.loads(line):
            case [int() | float(), list(events), *rest]:
                rank = rest[0] if rest else None
            case {"events": list(events)} as batch:
                rank = batch.get("data_parallel_rank", batch.get("attn_dp_rank"))
            case event:
                events, rank = [event], None
        packed: bytes = msgpack.packb([0.0, list(map(_with_bytes, events)), rank])
    except (*PARSE_ERRORS, OverflowError):
        return b""
    return packed


def _with_bytes(event: Any) -> Any:
    places: dict[str, Any] = {}
    if isinstance(event, dict):
        places = {name: name for name in _BYTES_AT if name in event}
    elif isinstance(event, list) and event:
        last = len(event) if event[0] == "BlockStored" else min(len(event), 2)
        places = {name: at for name, at in _BYTES_AT.items() if at < last}
    for name, place in places.items():
        event[place] = (_extra_keys if name == "extra_keys" else _hashes)(event[place])
    return event


def _hashes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_hashes, value))
    if not isinstance(value, str):
        return value
    if _HEX.fullmatch(value):
        return bytes.fromhex(value)
    return value if value.lstrip("-").isdecimal() else base64.b64decode(value, validate=True)


def _extra_keys(blocks: Any) -> Any:
    """A digest of embeddings ends each block's items. A salt looks alike, but is given once."""
    if isinstance(blocks, list) and len(blocks) > 1 and all(map(_ends_in_digest, blocks)):
        return [[*items[:-1], base64.b64decode(items[-1])] for items in blocks]
    return blocks


def _ends_in_digest(items: Any) -> bool:
    match items:
        case [*_, str(last)]:
            return _DIGEST.fullmatch(last) is not None
    return False
