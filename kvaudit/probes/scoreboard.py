"""Collects the outcomes of the probes, and applies the waivers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.findings import RULES, Finding
from kvaudit.core.results import PROPERTIES, Outcome, Property

Cause = tuple[str, frozenset[str]]
"""A rule and the fields at fault. Each has one finding, however many probes show it."""

_RANK: tuple[Outcome, ...] = ("untested", "pass", "waived", "fail")


@dataclass
class Scoreboard:
    rows: Sequence[str]
    failed: dict[Cause, dict[Property, None]] = field(default_factory=dict)
    """The properties that each finding covers. Its example shows the first."""
    untested: dict[str, str] = field(default_factory=dict)
    """By topic, so that each is reported once."""
    doubts: dict[str, str] = field(default_factory=dict)
    _findings: dict[Cause, Finding] = field(default_factory=dict)
    _marks: list[tuple[Property, Iterable[str], Outcome | Cause]] = field(default_factory=list)

    @property
    def findings(self) -> dict[Cause, Finding]:
        """A finding that covers several properties lists them in its message."""
        found = dict(self._findings)
        for cause, (shown, *others) in self.failed.items():
            if others:
                covers = (
                    f" This pair fails the {shown} property; other pairs fail {', '.join(others)}."
                )
                found[cause] = replace(found[cause], message=found[cause].message + covers)
        return found

    def mark(self, property: Property, fields: Iterable[str], *, tested: bool) -> None:
        self._marks.append((property, fields, "pass" if tested else "untested"))

    def add(self, finding: Finding) -> Cause:
        """Records a finding without a cell of the table."""
        cause = finding.rule, frozenset(finding.fields)
        self._findings.setdefault(cause, finding)
        return cause

    def fail(self, property: Property, finding: Finding, rows: Iterable[str] = ()) -> None:
        """The rows that fail are the finding's fields, unless `rows` are given."""
        cause = self.add(finding)
        self.failed.setdefault(cause, {})[property] = None
        self._marks.append((property, rows or finding.fields, cause))

    def table(self, waived: Sequence[Finding]) -> dict[str, dict[Property, Outcome]]:
        cells: dict[tuple[str, Property], Outcome] = {}
        findings = self.findings
        for property, fields, mark in self._marks:
            outcome: Outcome
            if isinstance(mark, str):
                outcome = mark
            else:
                outcome = "waived" if findings[mark] in waived else "fail"
            for name in fields:
                cells[name, property] = max(
                    cells.get((name, property), outcome), outcome, key=_RANK.index
                )
        return {
            name: {each: cells[name, each] for each in PROPERTIES if (name, each) in cells}
            for name in self.rows
        }


class Waiver(NamedTuple):
    rule: str
    field: str
    """Empty for every field. For a server it may be the path of a route instead."""

    @classmethod
    def parse(cls, text: str) -> Waiver:
        rule, colon, field = (part.strip() for part in text.partition(":"))
        if rule not in RULES or (colon and not field):
            raise InputError(f"--waive {text}: write RULE or RULE:FIELD. Rules: {', '.join(RULES)}")
        return cls(rule, field)

    def covers(self, finding: Finding) -> bool:
        routes = (place.file for place in finding.locations if not place.line)
        return finding.rule == self.rule and self.field in ("", *finding.fields, *routes)

    def __str__(self) -> str:
        return ":".join(filter(None, self))


def waive(waivers: Sequence[Waiver], found: Sequence[Finding]) -> tuple[list[Finding], list[str]]:
    """The findings that a waiver covers, and the waivers that cover none."""
    waived = [finding for finding in found if any(waiver.covers(finding) for waiver in waivers)]
    stale = (waiver for waiver in dict.fromkeys(waivers) if not any(map(waiver.covers, found)))
    return waived, list(map(str, stale))
