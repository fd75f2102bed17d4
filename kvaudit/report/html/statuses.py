"""The cache by status."""

from __future__ import annotations

from collections.abc import Iterator

from kvaudit.core.result import ScanResult
from kvaudit.report.html import marks
from kvaudit.report.html.markup import tag
from kvaudit.report.html.page import Section
from kvaudit.report.terminal import counted
from kvaudit.report.words import scan as words


def statuses(result: ScanResult) -> Iterator[Section]:
    if not (total := result.entries["total"]):
        return
    counts = {status: result.entries[status] for status in words.MEANINGS}
    lead = f"The evidence explains {words.percent(result.coverage)} of "
    lead += f"{counted(total, 'entry', 'entries')}."
    if result.verdict == "clean":
        lead += " A clean result covers the namespaces in that evidence, and no others."
    legend = marks.legend(counts, {status: (status, m) for status, m in words.MEANINGS.items()})
    title = "The cache by status" + ", before the change" * bool(result.written)
    yield Section("status", title, (tag("p.lead", lead), marks.bar(counts, 34), legend))
