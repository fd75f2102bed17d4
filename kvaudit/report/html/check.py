"""The sections of a report on a key function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from kvaudit.core.results import PROPERTIES, CheckResult, Outcome, Property
from kvaudit.report import words
from kvaudit.report.common import notes
from kvaudit.report.html.findings import findings
from kvaudit.report.html.markup import name, tag
from kvaudit.report.html.page import Section, listed, next_steps


def sections(result: CheckResult) -> Iterator[Section]:
    yield from listed("scheme", "Its scheme", list(filter(None, [words.same_keys(result)])))
    if any(result.table.values()):
        yield Section("probes", "What was probed", _probes(result.table))
    yield from findings(result.findings, "Findings")
    yield from listed("waived", "Waived", list(map(words.briefly, result.waived)))
    yield from listed("untested", "Not tested", result.untested)
    yield from listed("notes", "Notes", list(notes(result)))
    yield from next_steps(words._check_steps(result))


def _probes(table: Mapping[str, Mapping[Property, Outcome]]) -> Iterator[Element]:
    """Properties are the columns: there are eight at most, and any number of fields."""
    columns = [column for column in PROPERTIES if any(column in row for row in table.values())]
    head = tag("tr", tag("th", "Field"), (tag("th", tag("span", column)) for column in columns))
    rows = (
        tag("tr", tag("th", name(field), scope="row"), (_cell(row.get(each)) for each in columns))
        for field, row in table.items()
    )
    yield tag("table.probes", tag("thead", head), tag("tbody", rows))
    seen = {row.get(column) for row in table.values() for column in columns}
    explained = (mark for mark in words.MARKS_EXPLAINED if mark in seen)
    yield tag(
        "ul.key.aside",
        (tag("li", tag("b", words.MARKS[m]), words.MARKS_EXPLAINED[m]) for m in explained),
    )
    yield tag("h3", "What should hold")
    yield tag("dl", ((tag("dt", column), tag("dd", PROPERTIES[column])) for column in columns))


def _cell(outcome: Outcome | None) -> Element:
    return tag(f"td.{outcome or 'aside'}", words.MARKS[outcome])
