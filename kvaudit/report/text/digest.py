"""A scan's findings in few lines."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console

from kvaudit.audit.labels import listing
from kvaudit.core.findings import Finding
from kvaudit.report.causes import main_causes, places
from kvaudit.report.terminal import counted, plain, show, show_heading

CAUSES_SHOWN = 5
EXAMPLES_SHOWN = 3


def show_findings(findings: Sequence[Finding], console: Console) -> None:
    shown = sum(_show_cause(alike, console) for alike in main_causes(findings, CAUSES_SHOWN))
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
            show(console, plain(places(first), "dim"), 2)
        return len(alike)
    show(console, plain(first.pattern), 2)
    for finding in alike[:EXAMPLES_SHOWN]:
        show(console, plain(listing(finding.namespaces)), 4)
    return min(len(alike), EXAMPLES_SHOWN)
