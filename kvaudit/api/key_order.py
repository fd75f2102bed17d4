"""Findings on requests that the order of their JSON keys kept from sharing a prefix."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from kvaudit.audit.labels import Labels, listing
from kvaudit.core.findings import Finding
from kvaudit.evidence.requests import Reordering

_POSITION = re.compile(r"(messages|tool_calls|content|documents)\[\d+\]")
"""Where in a conversation a client does it is no part of the cause."""


def key_order_findings(found: Sequence[Reordering], label: Labels) -> Iterator[Finding]:
    """One for each path. The template has the fault, whatever the scheme."""
    causes: dict[str, list[Reordering]] = {}
    for each in found:
        causes.setdefault(_POSITION.sub(r"\1", each.paths[0]), []).append(each)
    for alike in causes.values():
        worst = max(alike, key=lambda each: each.recomputed)
        earlier, later = worst.locations
        others = len({each.locations[1] for each in alike}) - 1
        message = (
            f"Two requests of {label(worst.scope)} spell the keys of {listing(worst.paths)} in "
            "different orders, and the chat template keeps the order. "
            f"Tokens recomputed for {later}, which it could have shared with {earlier}: "
            f"{worst.recomputed:,}. "
            + f"At least {others:,} more of the requests missed in the same way. " * bool(others)
            + "Their pages differ, and are never merged. Have clients send the keys in one order."
        )
        names = tuple(dict.fromkeys(label(each.scope) for each in alike))
        yield Finding("order-sensitive", None, message, worst.locations, names)
