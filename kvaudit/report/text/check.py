"""The text report on a key function: the verdict, what was probed, and a pair for each fault."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvaudit.audit.labels import listing
from kvaudit.core.findings import Finding
from kvaudit.core.results import PROPERTIES, CheckResult, Outcome
from kvaudit.report.run import comparison, notes, pair
from kvaudit.report.terminal import (
    plain,
    printable,
    show,
    show_heading,
    show_headline,
    show_remarks,
    show_step,
    show_whole,
)
from kvaudit.report.words import check as words
from kvaudit.report.words.check import MARKS, MARKS_EXPLAINED

TABLE_WIDTH = 80
GAP = "  "
STYLES: dict[Outcome | None, str] = {
    "pass": "green",
    "fail": "bold red",
    "waived": "yellow",
    "untested": "yellow",
    None: "dim",
}


def render_check(result: CheckResult, console: Console) -> None:
    show_headline(console, words.headline(result))
    show(console, plain(", ".join(words.subject(result)), "dim"))
    if same := words.same_keys(result):
        show(console, plain(same))
    if any(result.table.values()):
        console.line()
        for line in _table(result):
            line.rstrip()
            show_whole(console, line)
        _show_legend(result, console)
    for finding in result.findings:
        _show_finding(finding, console)
    _show_list("Waived", [words.briefly(finding) for finding in result.waived], console)
    _show_list("Not tested", result.untested, console)
    show_remarks(console, "Doubt", result.doubts, "yellow")
    show_remarks(console, "Note", notes(result))
    if result.findings:
        console.line()
    for step in words.steps(result):
        show_step(console, step)


def _table(result: CheckResult) -> Iterator[Text]:
    """Laid out here, since Rich would cut marks and names short to fit a narrow terminal."""
    rows = result.table
    widths = {
        column: max(len(column), *(len(MARKS[row.get(column)]) for row in rows.values()))
        for column in PROPERTIES
        if any(column in row for row in rows.values())
    }
    room = TABLE_WIDTH - len(GAP) - sum(len(GAP) + width for width in widths.values())
    names = {field: printable(field) for field in rows}
    margin = max((cell_len(n) for n in names.values() if cell_len(n) <= room), default=0)

    def line(name: str, cells: Iterator[tuple[str, str]]) -> Text:
        padded = zip(cells, widths.values(), strict=True)
        marks = ((GAP + mark.ljust(width), style) for (mark, style), width in padded)
        return Text.assemble(GAP + name + " " * (margin - cell_len(name)), *marks)

    yield line("", ((column, "bold") for column in widths))
    for field, name in names.items():
        if cell_len(name) > room:
            yield Text(GAP + name)
            name = ""
        outcomes = map(rows[field].get, widths)
        yield line(name, ((MARKS[outcome], STYLES[outcome]) for outcome in outcomes))


def _show_legend(result: CheckResult, console: Console) -> None:
    rows = result.table.values()
    seen = {column: {row.get(column) for row in rows} for column in PROPERTIES}
    marks = {outcome for outcomes in seen.values() if outcomes != {None} for outcome in outcomes}
    explained = [f"{MARKS[m]} {meaning}" for m, meaning in MARKS_EXPLAINED.items() if m in marks]
    if explained:
        show(console, plain(f"({', '.join(explained)})", "dim"), 2)
    if failed := [column for column in PROPERTIES if seen[column] & {"fail", "waived"}]:
        legend = Table.grid(padding=(0, 2))
        for column in failed:
            legend.add_row(plain(column, "bold"), plain(PROPERTIES[column]))
        console.line()
        show(console, plain("What should hold, and does not:"), 2)
        show(console, legend, 4)


def _show_finding(finding: Finding, console: Console) -> None:
    facts = [", ".join(finding.fields), finding.impact]
    show_heading(console, finding, ": ".join(filter(None, facts)))
    show(console, plain(finding.message), 2)
    if finding.locations:
        show(console, plain(listing(map(str, finding.locations)), "dim"), 2)
    if finding.example:
        show(console, plain(comparison(finding.example)), 2)
        for request in pair(finding.example):
            show_whole(console, plain(f"    {request}"))


def _show_list(title: str, items: Sequence[str], console: Console) -> None:
    if items:
        bullets = Table.grid(padding=(0, 1))
        for item in items:
            bullets.add_row("-", plain(item))
        console.line()
        show(console, plain(f"{title}:", "bold"))
        show(console, bullets, 2)
