"""What a run of probes has shown so far."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvaudit.core.findings import Finding
from kvaudit.core.gate import PROPERTIES, Outcome, Property

Cause = tuple[str, frozenset[str]]
"""A rule and the fields at fault. Each has one finding, however many probes show it."""

_RANK: tuple[Outcome, ...] = ("untested", "pass", "waived", "fail")


@dataclass
class Sheet:
    rows: Sequence[str]
    findings: dict[Cause, Finding] = field(default_factory=dict)
    untested: dict[str, str] = field(default_factory=dict)
    """By topic, so that each is said once."""
    doubts: dict[str, str] = field(default_factory=dict)
    _marks: list[tuple[Property, Iterable[str], Outcome | Cause]] = field(default_factory=list)

    def mark(self, property: Property, fields: Iterable[str], *, tested: bool) -> None:
        self._marks.append((property, fields, "pass" if tested else "untested"))

    def fail(self, property: Property, finding: Finding, fields: Iterable[str] = ()) -> None:
        """`fields` are the cells that fail, if those are more than the finding names."""
        cause = finding.rule, frozenset(finding.fields)
        self.findings.setdefault(cause, finding)
        self._marks.append((property, fields or finding.fields, cause))

    def table(self, waived: Sequence[Finding]) -> dict[str, dict[Property, Outcome]]:
        cells: dict[tuple[str, Property], Outcome] = {}
        for property, fields, mark in self._marks:
            outcome: Outcome
            if isinstance(mark, str):
                outcome = mark
            else:
                outcome = "waived" if self.findings[mark] in waived else "fail"
            for name in fields:
                cells[name, property] = max(
                    cells.get((name, property), outcome), outcome, key=_RANK.index
                )
        return {
            name: {each: cells[name, each] for each in PROPERTIES if (name, each) in cells}
            for name in self.rows
        }
