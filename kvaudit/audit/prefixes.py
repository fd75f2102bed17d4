"""Most requests start like the last one of their scope. Those blocks are not hashed again."""

from __future__ import annotations

from typing import NamedTuple

from kvaudit.core.request import Request, common_length
from kvaudit.core.scheme import Scheme

_WORTH_REUSING = 8
"""Blocks."""


class Chains(NamedTuple):
    request: Request
    keys: list[bytes]
    """By scheme: its keys end to end."""


def shared_blocks(earlier: Chains | None, request: Request, block_size: int) -> int:
    """How many leading blocks the request can take over from an earlier one of its scope."""
    if earlier is None or any(each.media or each.digests for each in (earlier.request, request)):
        return 0
    count = common_length(request.tokens, earlier.request.tokens) // block_size
    return count if count >= _WORTH_REUSING else 0


def chain(scheme: Scheme, request: Request, block_size: int, known: bytes) -> bytes:
    """The request's keys end to end, given the first of them."""
    if not (known and scheme.resumable) or scheme.reach:
        return b"".join(scheme.keys(request, block_size))
    rest = Request(request.tokens[len(known) // scheme.key_size * block_size :], request.scope)
    return known + b"".join(scheme.keys(rest, block_size, known[-scheme.key_size :]))
