"""Tells a URL from a path, and keeps passwords out of both. `Path` would break a URL's `//`."""

from __future__ import annotations

import re

from kvaudit.core.errors import InputError

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
# One slash is enough, in case the URL has been through `Path`.
_PASSWORD = re.compile(
    r"(?is)\w:/(?:.*:.*@|.*[?&;][\w-]*(?:pass|pwd|secret|token|auth)[\w-]*=)"
    r"|^[^/]*:[^/]+@[\w.-]+:\d+(?:/\d+)?$"  # the scheme or its slashes were forgotten
)


def is_url(target: object) -> bool:
    return isinstance(target, str) and _URL.match(target) is not None


def refuse_passwords(*given: object) -> None:
    if any(_PASSWORD.search(str(each)) for each in given):
        raise InputError(
            "a URL holds a password, which other users and the shell's history can see. Take it "
            "out, and set REDISCLI_AUTH for Redis or the AWS_* variables for S3"
        )
