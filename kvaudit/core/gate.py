"""What `check` found out about a key function. Its requests are synthetic: nothing is secret."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kvaudit.core.findings import Finding, Judged
from kvaudit.core.request import Location

Property = Literal[
    "hashed", "exact", "tagged", "framed", "ordered", "strong", "canonical", "stable"
]
Outcome = Literal["pass", "fail", "waived", "untested"]

PROPERTIES: dict[Property, str] = {
    "hashed": "absent and other values get other keys, in every block",
    "exact": "0, and values that differ only late, in case or in high bits, get other keys",
    "tagged": "one field's value in another field gets other keys",
    "framed": "moving a boundary between fields, tags or tokens changes the key",
    "ordered": "swapping two values, tokens, blocks or media changes the key",
    "strong": "keys have 128 bits, and no edits cancel",
    "canonical": "the order of fields, of tags and of loading adapters changes nothing",
    "stable": "a fresh process, a longer prompt and the lock file give the same keys",
}


@dataclass(frozen=True)
class CheckResult(Judged):
    subject: str
    """A scheme, `FILE.py:FUNCTION`, or an installed engine and its release."""
    source: Location | None
    """Where a hasher is defined."""
    block_size: int
    table: Mapping[str, Mapping[Property, Outcome]]
    """By field, `tokens` first. A property that does not apply to a field is left out."""
    requests: int
    findings: tuple[Finding, ...]
    waived: tuple[Finding, ...] = ()
    stale_waivers: tuple[str, ...] = ()
    """Waivers that match no finding."""
    untested: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    """Why the subject cannot pass, though nothing was found."""
    notes: tuple[str, ...] = ()
    equals: tuple[str, ...] | None = None
    """For an installed engine: the built-in schemes that give its keys."""
