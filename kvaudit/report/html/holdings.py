"""The entries by namespace."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from kvaudit.core.results import Holding, ScanResult
from kvaudit.report.html import marks
from kvaudit.report.html.markup import name, tag
from kvaudit.report.words import MEANINGS

SHORTEST_BAR = 0.04


def holdings(result: ScanResult, *, with_plan: bool) -> Element | None:
    if not (result.pictures and (rows := result.pictures.holdings)):
        return None
    largest = max(sum(holding.entries.values()) for holding in rows)

    def row(holding: Holding) -> Element:
        counts = {status: holding.entries[status] for status in MEANINGS}
        total = sum(counts.values())
        bar = marks.bar(counts, 10, max(total / largest, SHORTEST_BAR))
        fates = (total - holding.invalidated, holding.invalidated) if with_plan else ()
        return tag(
            "tr",
            tag("th", name(holding.name), scope="row"),
            tag("td.meter", bar, tag("span.aside", marks.described(counts))),
            (tag("td.number" if count else "td.number.aside", f"{count:,}") for count in fates),
        )

    fates = (tag("th.number", "Kept"), tag("th.number", "Lost")) if with_plan else None
    head = tag("tr", tag("th", "Namespace"), tag("th", "Entries"), fates)
    return tag("table.holdings", tag("thead", head), tag("tbody", map(row, rows)))
