"""What `scan` and `check` report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kvaudit.core.request import Location

Severity = Literal["low", "medium", "high"]
Verdict = Literal["clean", "findings", "inconclusive"]

SEVERITIES: tuple[Severity, ...] = ("low", "medium", "high")

RULES: dict[str, Severity] = {
    "namespace-collision": "high",
    "foreign-prefix": "high",
    "order-blind": "high",
    "content-blind": "high",
    "order-sensitive": "medium",
    "unstable-key": "medium",
    "weak-key": "medium",
    "key-drift": "medium",
    "damaged-entry": "high",
    "wrong-content": "high",
}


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
    impact: Literal["wrong output", "leak"] | None = None
    entries: int = 0
    """Stored entries that the cause touches directly."""
    pattern: str | None = None
    """The message without its namespaces. A short report gathers findings that share one."""

    @property
    def severity(self) -> Severity:
        return RULES[self.rule]

    def reaches(self, threshold: Severity) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(threshold)
