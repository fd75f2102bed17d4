"""The cache by status."""

from __future__ import annotations

from collections.abc import Iterator

from kvaudit.core.results import ScanResult
from kvaudit.report import words
from kvaudit.report.common import counted
from kvaudit.report.html import marks
from kvaudit.report.html.holdings import holdings
from kvaudit.report.html.markup import tag
from kvaudit.report.html.page import Section


def statuses(result: ScanResult, *, by_namespace: bool) -> Iterator[Section]:
    if not (total := result.entries["total"]):
        return
    counts = {status: result.entries[status] for status in words.MEANINGS}
    lead = f"The evidence explains {words.percent(result.coverage)} of "
    lead += f"{counted(total, 'entry', 'entries')}."
    if result.verdict == "clean":
        lead += " A clean result covers the namespaces in that evidence, and no others."
    legend = marks.legend(counts, words.MEANINGS)
    title = "The cache by status" + ", before the change" * bool(result.written)
    table = holdings(result, with_plan=False) if by_namespace else None
    yield Section("status", title, (tag("p.lead", lead), marks.bar(counts, 34), legend, table))
