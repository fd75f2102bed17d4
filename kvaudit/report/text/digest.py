"""A scan's findings in few lines: those with one cause together, and every rule represented."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, zip_longest

from rich.console import Console

from kvaudit.audit.labels import listing
from kvaudit.core.findings import Finding
from kvaudit.report.terminal import counted, plain, show, show_heading

CAUSES_SHOWN = 5
EXAMPLES_SHOWN = 3
LOCATIONS_SHOWN = 4


def by_cause(findings: Sequence[Finding]) -> list[list[Finding]]:
    causes: dict[object, list[Finding]] = {}
    for finding in findings:
        cause = finding.rule, finding.scheme, finding.pattern or finding.message
        causes.setdefault(cause, []).append(finding)
    return list(causes.values())


def show_findings(findings: Sequence[Finding], console: Console) -> None:
    causes = by_cause(findings)
    by_rule: dict[object, list[int]] = {}
    for number, alike in enumerate(causes):
        # Each scheme has its turn too: what the new one leaves unfixed must not be cut off.
        by_rule.setdefault((alike[0].rule, alike[0].scheme), []).append(number)
    in_turn = [n for n in chain.from_iterable(zip_longest(*by_rule.values())) if n is not None]
    shown = sum(_show_cause(causes[number], console) for number in sorted(in_turn[:CAUSES_SHOWN]))
    if shown < len(findings):
        console.line()
        more = counted(len(findings) - shown, "more finding")
        show(console, plain(f"{more}: --format json lists them all."))


def _show_cause(alike: Sequence[Finding], console: Console) -> int:
    """Returns how many of the findings it showed."""
    first, entries = alike[0], sum(finding.entries for finding in alike)
    stored = counted(entries, "entry", "entries") if entries else None
    show_heading(console, first, ", ".join(filter(None, (first.scheme, first.impact, stored))))
    if len(alike) == 1 or not first.pattern:
        show(console, plain(first.message), 2)
        if first.locations:
            show(console, plain(_places(first), "dim"), 2)
        return len(alike)
    show(console, plain(first.pattern), 2)
    for finding in alike[:EXAMPLES_SHOWN]:
        show(console, plain(listing(finding.namespaces)), 4)
    return min(len(alike), EXAMPLES_SHOWN)


def _places(finding: Finding) -> str:
    file = finding.locations[0].file
    lines = [place.line for place in finding.locations if place.file == file][:LOCATIONS_SHOWN]
    more = ", ..." if len(finding.locations) > len(lines) else ""
    return f"{file}:{', '.join(map(str, sorted(lines)))}{more}"
