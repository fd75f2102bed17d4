"""Stores in a server. Each kind of server has a module, which is imported only for its URLs."""

from __future__ import annotations

from importlib import import_module
from urllib.parse import urlsplit

from kvaudit.core.errors import InputError, missing_extra
from kvaudit.core.urls import refuse_passwords
from kvaudit.stores.remote.server import Server, check_address

_MODULES = {"redis": "redis", "rediss": "redis", "s3": "s3", "mooncake": "mooncake"}
"""By a URL's scheme. A module's name is also that of its extra."""


def connect(url: str, rate: float | None = None) -> Server:
    """No error repeats the URL, since a mistyped one may hold a password anywhere."""
    refuse_passwords(url)
    if rate is not None and not rate >= 1:
        raise InputError("--rate must be 1 or more")
    scheme = url.partition(":")[0].lower()
    if scheme not in _MODULES:
        raise InputError(f"a URL must start with one of {':// '.join(_MODULES)}://")
    try:
        module = import_module(f"{__name__}.{_MODULES[scheme]}")
    except ImportError:
        raise missing_extra(f"{scheme}://", _MODULES[scheme]) from None
    if not module.URL.fullmatch(scheme + url[len(scheme) :]):
        raise InputError(f"the URL must have the form {module.USAGE}")
    try:
        parts = urlsplit(url, allow_fragments=False)
        check_address(parts)
    except ValueError:
        raise InputError("the URL's host or port is not valid") from None
    server: Server = module.Client(parts, rate)
    return server
