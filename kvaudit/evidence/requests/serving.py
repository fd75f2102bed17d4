"""Reads who sent a request, when, and how much of it the engine served from cache."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import datetime, timezone
from functools import partial
from typing import Annotated, Any

import msgspec

from kvaudit.core.request import Serving
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests.record import FieldMap
from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.objects import NULL

SERVING_PREFILTER = re.compile(rb'"(?:tenant|request_id|cached_tokens|time)')
"""Matches every line that has one of the fields, so the other lines need no search."""


class _Fields(msgspec.Struct, gc=False):
    tenant: msgspec.Raw = NULL
    request_id: msgspec.Raw = NULL
    cached_tokens: msgspec.Raw = NULL
    time: msgspec.Raw = NULL
    timestamp: msgspec.Raw = NULL


_decode = msgspec.json.Decoder(_Fields).decode
_lenient = partial(msgspec.json.Decoder, strict=False)  # some loggers quote their numbers
_decode_name = msgspec.json.Decoder(str | int).decode
_decode_time = _lenient(datetime).decode


def _name(value: msgspec.Raw) -> str | None:
    return str(_decode_name(value)) or None


def _seconds(value: msgspec.Raw) -> float:
    time: datetime = _decode_time(value)
    return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc).timestamp()


_READERS: dict[str, Callable[[msgspec.Raw], Any]] = {
    "tenant": _name,
    "request_id": _name,
    "cached_tokens": _lenient(Annotated[int, msgspec.Meta(ge=0, lt=2**31)]).decode,
    "time": _seconds,
}


def read_serving(
    line: bytes, scope: Scope, fields: FieldMap, matched: set[str]
) -> tuple[Serving, list[str]]:
    """Also returns the fields that were ignored because their values make no sense."""
    own, values, invalid = _decode(line), {}, []
    for field, read in _READERS.items():
        given = [own.time, own.timestamp] if field == "time" else [getattr(own, field)]
        if field in fields.paths and (mapped := fields.find(field, line)) is not None:
            matched.add(field)
            given = [mapped]
        for value in () if field in fields.absent else given:
            try:
                if value != NULL and field not in values:
                    values[field] = read(value)
            except (*PARSE_ERRORS, OverflowError):
                invalid.append(field)
    shown = {field: value for field, value in values.items() if value not in scope.secrets}
    return Serving(**shown), [field for field in invalid if field not in values]
