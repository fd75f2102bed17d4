"""Findings, notices and verdicts: what `scan` and `check` report."""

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
    "scope-mismatch": "medium",
    "missing-scope": "high",
}

MAX_LOCATIONS = 200
"""A finding lists at most this many lines of the evidence."""

CONSEQUENCES: dict[Impact, str] = {
    "wrong output": "Their adapters differ, so a cache hit gives wrong output.",
    "leak": "Only the tenants differ, so a cache hit leaks what another tenant has sent.",
    "misrouting": "These are event hashes, so a router that uses them can pick the wrong server.",
}


@dataclass(frozen=True)
class Example:
    """Two made-up request log records that reproduce a fault."""

    requests: tuple[dict[str, Any], dict[str, Any]]
    block_size: int
    blocks: tuple[int, int]
    """For each request, the block whose key shows the fault, counted from 0."""
    equal: bool
    """True if the keys are equal and should differ. False if they differ and should be equal."""


@dataclass(frozen=True)
class Finding:
    """One fault, such as two colliding namespaces, however many blocks it affects."""

    rule: str
    scheme: str | None
    """The scheme that has the fault. None if no scheme fits, or if the fault is not a scheme's."""
    message: str
    locations: tuple[Location, ...] = ()
    namespaces: tuple[str, ...] = ()
    """The namespaces involved, as reports show them."""
    impact: Impact | None = None
    entries: int = 0
    """How many stored entries the fault affects directly."""
    pattern: str | None = None
    """The message without the namespaces. The text report groups findings with equal patterns."""
    fields: tuple[str, ...] = ()
    """From `check` and `--require`: the request fields at fault, which may include `tokens`."""
    example: Example | None = None
    cause: str | None = None
    """A name that never changes, such as `short-key`, for a finding with no namespaces or fields.

    SARIF's fingerprint uses it in place of the message, so that the message can be reworded.
    """
    commands: tuple[str, ...] = ()
    """From `check --server`: shell lines that show the fault again."""
    values: tuple[str, ...] = ()
    """What the message ends by pointing to: Python expressions from `check --digest`, or lines
    of a request log from `check --against`."""

    @property
    def severity(self) -> Severity:
        return RULES[self.rule]

    def reaches(self, threshold: Severity) -> bool:
        """Whether it is at least as severe as `threshold`."""
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(threshold)


class Notice(NamedTuple):
    """A note or a doubt: something that a report says besides its findings."""

    code: str
    """A stable name for its kind, such as `low-coverage`. The text may change between releases."""
    text: str
    is_doubt: bool = False
    """A doubt is a gap in the evidence. It rules out a clean verdict, and blocks a migration."""


class Judged:
    """The base of results that have a verdict. Findings take precedence over doubts."""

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
