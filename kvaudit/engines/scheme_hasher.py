"""A scheme as a key function. A fresh process loads this file as its hasher."""

from __future__ import annotations

from collections.abc import Mapping

from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import get_scheme
from kvaudit.probes.fields import Record

_loaded: list[Scheme] = []


def scheme_keys(scheme: Scheme, record: Record, block_size: int) -> list[str]:
    request = Request.of(record)
    if reason := scheme.why_no_keys(request):
        raise ValueError(reason)
    suffix = scheme.suffix(request.scope)
    return [key.hex() + suffix for key in scheme.keys(request, block_size)]


def setup(options: Mapping[str, str]) -> dict[str, str]:
    _loaded.append(get_scheme(options["scheme"]))
    return {}


def block_keys(record: Record, block_size: int) -> list[str]:
    return scheme_keys(_loaded[0], record, block_size)
