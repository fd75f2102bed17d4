"""Findings for a reader: those with one cause together, and every rule represented."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, zip_longest

from kvaudit.core.findings import Finding

LOCATIONS_SHOWN = 4


def main_causes(findings: Sequence[Finding], most: int) -> list[list[Finding]]:
    by_cause: dict[object, list[Finding]] = {}
    for finding in findings:
        cause = finding.rule, finding.scheme, finding.pattern or finding.message
        by_cause.setdefault(cause, []).append(finding)
    causes = list(by_cause.values())
    by_rule: dict[object, list[int]] = {}
    for number, alike in enumerate(causes):
        # Each scheme has its turn too: what the new one leaves unfixed must not be cut off.
        by_rule.setdefault((alike[0].rule, alike[0].scheme), []).append(number)
    in_turn = [n for n in chain.from_iterable(zip_longest(*by_rule.values())) if n is not None]
    return [causes[number] for number in sorted(in_turn[:most])]


def places(finding: Finding) -> str:
    file = finding.locations[0].file
    lines = [place.line for place in finding.locations if place.file == file][:LOCATIONS_SHOWN]
    more = ", ..." if len(finding.locations) > len(lines) else ""
    return f"{file}:{', '.join(map(str, sorted(lines)))}{more}"
