"""The text report, for a terminal or a file."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kvaudit.audit.labels import listing
from kvaudit.core.findings import Finding
from kvaudit.core.results import PROPERTIES, CheckResult, Outcome, ScanResult
from kvaudit.report import words
from kvaudit.report.common import (
    Result,
    Run,
    comparison,
    counted,
    main_causes,
    notes,
    pair,
    places,
    printable,
)
from kvaudit.report.words import MARKS, MARKS_EXPLAINED

FILE_WIDTH = 100


def render(result: Result, console: Console, evidence: Sequence[str] | None = None) -> None:
    if isinstance(result, CheckResult):
        render_check(result, console)
    else:
        render_scan(result, console, evidence)


def dumps(result: Result, run: Run) -> str:
    page = io.StringIO()
    render(result, Console(file=page, width=FILE_WIDTH, color_system=None), run.evidence)
    return page.getvalue()


STATUS_STYLES = {"sound": "green", "unknown": "yellow"}


def render_scan(result: ScanResult, console: Console, evidence: Sequence[str] | None) -> None:
    show_headline(console, words._scan_headline(result))
    show(console, plain(", ".join(words._scan_facts(result)), "dim"))
    if result.entries["total"]:
        console.line()
        show(console, _statuses(result), 2)
    removes = result.command == "invalidate"
    if result.schemes and not removes:
        console.line()
        show(console, _side_by_side(result), 2)
    if not (result.written or removes):
        show_findings(result.findings, console)
    show_remarks(console, "Doubt", result.doubts, "yellow")
    show_remarks(console, "To migrate", words.obstacles(result), "yellow")
    show_remarks(console, "Note", result.notes)
    if outcome := words.outcome(result):
        console.line()
        show(console, plain(outcome))
    for step in words._scan_steps(result, evidence):
        show_step(console, step)


def _statuses(result: ScanResult) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right")
    for status, meaning in words.MEANINGS.items():
        if count := result.entries[status]:
            style = STATUS_STYLES.get(status, "red")
            table.add_row(plain(status, style), f"{count:,}", plain(meaning, "dim"))
    table.add_row(
        "explained", words.percent(result.coverage), plain("of the entries, by the evidence", "dim")
    )
    return table


def _side_by_side(result: ScanResult) -> Table:
    table = Table.grid(padding=(0, 3))
    table.add_column()
    for _ in result.schemes:
        table.add_column(justify="right")
    table.add_row("Namespaces that", *(plain(each.scheme, "bold") for each in result.schemes))
    table.add_row("  get another's keys", *(f"{each.colliding:,}" for each in result.schemes))
    table.add_row("  miss by order", *(f"{each.order_sensitive:,}" for each in result.schemes))
    return table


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
    show_headline(console, words._check_headline(result))
    show(console, plain(", ".join(words._check_facts(result)), "dim"))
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
    for step in words._check_steps(result):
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


if TYPE_CHECKING:
    from kvaudit.core.findings import Finding
    from kvaudit.report.words import Headline, Step

SEVERITY_STYLES = {"high": "bold red", "medium": "yellow", "low": "dim"}
VERDICT_STYLES = {"clean": "bold green", "findings": "bold red", "inconclusive": "bold yellow"}


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def show(console: Console, renderable: RenderableType, indent: int = 0) -> None:
    """Prints without the trailing spaces that Rich pads lines with."""
    padded = Padding(renderable, (0, 0, 0, indent), expand=False)
    for segments in console.render_lines(padded, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        show_whole(console, line)


def show_whole(console: Console, line: Text) -> None:
    """Neither wraps nor cuts the line, so that it can be copied."""
    console.print(line, soft_wrap=True)


def show_headline(console: Console, headline: Headline) -> None:
    word = plain(headline.word, VERDICT_STYLES[headline.tone])
    show(console, Text.assemble(word, plain(f"  {headline.summary}")))


def show_step(console: Console, step: Step) -> None:
    show(console, plain(step.purpose))
    show_whole(console, plain(f"  {step.command}", "bold"))


def show_heading(console: Console, finding: Finding, facts: str) -> None:
    rule = plain(f"{finding.severity} {finding.rule}", SEVERITY_STYLES[finding.severity])
    console.line()
    show(console, Text.assemble(rule, plain(f"  {facts}")))


def show_remarks(console: Console, title: str, lines: Iterable[str], colour: str = "") -> None:
    table = Table.grid(padding=(0, 1))
    for line in lines:
        table.add_row(plain(f"{title}:", f"bold {colour}"), plain(line))
    if table.rows:
        console.line()
        show(console, table)
