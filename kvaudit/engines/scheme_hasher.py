"""A scheme as a key function. A fresh process loads this file as its hasher."""

from __future__ import annotations

from collections.abc import Mapping

from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import ENGINES, get_engine, get_scheme
from kvaudit.probes.fields import Record

_loaded: list[Scheme] = []


def scheme_keys(scheme: Scheme, record: Record, block_size: int) -> list[str]:
    request = Request.of(record)
    if reason := scheme.why_no_keys(request):
        raise ValueError(reason)
    suffix = scheme.suffix(request.scope)
    return [key.hex() + suffix for key in scheme.keys(request, block_size)]


def stored_name(scheme: Scheme, record: Record, block_size: int) -> str | None:
    """The name of the request's first block, in the first of the engine's stores that says."""
    if scheme.engine not in ENGINES or scheme.kind != "storage":
        return None
    request = Request.of(record)
    try:
        keys, suffix = scheme.keys(request, block_size), scheme.suffix(request.scope)
    except ValueError:  # a lock file may hold a request that this scheme refuses
        return None
    forms = (layout.sample_form(scheme, suffix) for layout in get_engine(scheme.engine).layouts)
    return next((form.name(keys[0]) for form in forms if form and keys), None)


def setup(options: Mapping[str, str]) -> dict[str, str]:
    _loaded.append(get_scheme(options["scheme"]))
    return {}


def block_keys(record: Record, block_size: int) -> list[str]:
    return scheme_keys(_loaded[0], record, block_size)
