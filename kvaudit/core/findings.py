"""What `scan` and `check` report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvaudit.core.request import Location

Severity = Literal["low", "medium", "high"]
Impact = Literal["wrong output", "leak", "misrouting"]
Verdict = Literal["clean", "findings", "inconclusive"]

SEVERITIES: tuple[Severity, ...] = ("low", "medium", "high")

RULES: dict[str, Severity] = {
    "namespace-collision": "high",
    "foreign-prefix": "high",
    "field-dropped": "high",
    "order-blind": "high",
    "content-blind": "high",
    "order-sensitive": "medium",
    "unstable-key": "medium",
    "weak-key": "medium",
    "key-drift": "medium",
    "event-mismatch": "medium",
    "damaged-entry": "high",
    "wrong-content": "high",
}

CONSEQUENCES: dict[Impact, str] = {
    "wrong output": "Their adapters differ, so a hit gives wrong output.",
    "leak": "Only tenants differ, so a hit is a leak.",
    "misrouting": "These are event hashes, so it misleads routers and whatever else trusts them.",
}


@dataclass(frozen=True)
class Example:
    """Two synthetic request-log records that show a fault."""

    requests: tuple[dict[str, Any], dict[str, Any]]
    block_size: int
    blocks: tuple[int, int]
    """Of each request, counted from 0: the block whose key shows it."""
    equal: bool
    """Whether those two keys are equal, and should not be; else they differ, and should not."""


@dataclass(frozen=True)
class Finding:
    """One cause, such as a pair of namespaces or a field, however many blocks it touches."""

    rule: str
    scheme: str | None
    """The scheme that has the fault; None if the finding needs no scheme and none fits."""
    message: str
    locations: tuple[Location, ...] = ()
    namespaces: tuple[str, ...] = ()
    """The namespaces involved, as reports show them."""
    impact: Impact | None = None
    entries: int = 0
    """Stored entries that the cause touches directly."""
    pattern: str | None = None
    """The message without its namespaces. A short report gathers findings that share one."""
    fields: tuple[str, ...] = ()
    """From `check`: the request fields at fault, `tokens` among them."""
    example: Example | None = None
    cause: str | None = None
    """A name that never changes, such as `short-key`, for a finding with no namespaces or fields.

    SARIF's fingerprint uses it in place of the message, so that the message can be reworded.
    """

    @property
    def severity(self) -> Severity:
        return RULES[self.rule]

    def reaches(self, threshold: Severity) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(threshold)


class Notice(NamedTuple):
    """Something that a report says besides its findings."""

    code: str
    """A stable name for its kind, such as `low-coverage`. The text may change between releases."""
    text: str
    is_doubt: bool = False
    """Whether it keeps the cache from being called clean, or migrated."""


class Judged:
    """A result that has a verdict. Findings outrank a lack of evidence."""

    findings: tuple[Finding, ...]
    doubts: tuple[str, ...]

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return "findings"
        return "inconclusive" if self.doubts else "clean"

    def exit_code(self, fail_on: Severity = "medium") -> int:
        if any(finding.reaches(fail_on) for finding in self.findings):
            return 1
        return 3 if self.doubts else 0


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda f: (-SEVERITIES.index(f.severity), -f.entries)))
