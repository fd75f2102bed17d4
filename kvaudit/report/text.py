"""The text report, for a terminal or a file.

Names come from users' files, so every string goes through `_plain` and is never read as markup.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kvaudit.audit.labels import listing
from kvaudit.core.findings import Finding
from kvaudit.core.results import CheckResult, Exposure, PairOutcome, ScanResult
from kvaudit.engines.catalog import scheme_label
from kvaudit.report import words
from kvaudit.report.common import (
    TO_REPRODUCE,
    Result,
    Run,
    comparison,
    counted,
    main_causes,
    notes,
    outcomes,
    pair,
    places,
    printable,
)
from kvaudit.report.words import MARKS

FILE_WIDTH = 100
PROBE_TABLE_WIDTH = 80
CAUSES_SHOWN = 5
EXAMPLES_SHOWN = 3
EXPOSURES_SHOWN = 3

_GAP = "  "
_SEVERITY_STYLES = {"high": "bold red", "medium": "yellow", "low": "dim"}
_VERDICT_STYLES = {"clean": "bold green", "findings": "bold red", "inconclusive": "bold yellow"}
_STATUS_STYLES = {"sound": "green", "unknown": "yellow"}
_OUTCOME_STYLES: dict[PairOutcome | None, str] = {
    "pass": "green",
    "fail": "bold red",
    "waived": "yellow",
    "untested": "yellow",
    "skipped": "dim",
    None: "dim",
}


def dumps(result: Result, run: Run) -> str:
    page = io.StringIO()
    render(result, Console(file=page, width=FILE_WIDTH, color_system=None), run.repeated)
    return page.getvalue()


def render(result: Result, console: Console, repeated: Sequence[str] | None = None) -> None:
    word, tone, summary = words.headline(result)
    _show(console, Text.assemble(_plain(word, _VERDICT_STYLES[tone]), _plain(f"  {summary}")))
    _show(console, _plain(", ".join(words.facts(result)), "dim"))
    if isinstance(result, CheckResult):
        _show_check(console, result)
    else:
        _show_cache(console, result)
    for step in words.steps(result, repeated):
        _show(console, _plain(step.purpose))
        _show_unwrapped(console, _plain(f"  {step.command}", "bold"))


# A cache


def _show_cache(console: Console, result: ScanResult) -> None:
    if result.inventory:
        table = Table.grid(padding=(0, 2))
        for title, text in words.inventory(result.inventory).items():
            table.add_row(_plain(title, "bold"), _plain(text))
        console.line()
        _show(console, table, 2)
    elif result.entries["total"]:
        console.line()
        _show(console, _status_table(result), 2)
    if words.schemes(result):
        console.line()
        _show(console, _scheme_table(result), 2)
        _show(console, _plain(words.NAMESPACE, "dim"), 2)
    if not (result.written or result.command == "invalidate"):
        _show_main_causes(console, result)
    if result.exposures:
        _show_exposures(console, result.exposures)
    _show_remarks(console, "Doubt", result.doubts, "yellow")
    _show_remarks(console, "To migrate", words.obstacles(result), "yellow")
    _show_remarks(console, "Note", result.notes)
    if outcome := words.outcome(result):
        console.line()
        _show(console, _plain(outcome))
    if result.inventory:
        console.line()


def _status_table(result: ScanResult) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right")
    for status, meaning in words.STATUSES.items():
        if count := result.entries[status]:
            style = _STATUS_STYLES.get(status, "red")
            table.add_row(_plain(status, style), f"{count:,}", _plain(meaning, "dim"))
    if result.target is not None:
        meaning = "of the entries are explained by the evidence"
        table.add_row("coverage", words.percent(result.coverage), _plain(meaning, "dim"))
    return table


def _scheme_table(result: ScanResult) -> Table:
    table = Table.grid(padding=(0, 3))
    table.add_column()
    table.add_column(justify="right")
    table.add_column(justify="right")
    table.add_row("Namespaces", "sharing keys", "affected by field order")
    for each in result.schemes:
        label = _plain(scheme_label(each.scheme), "bold")
        table.add_row(label, f"{each.colliding:,}", f"{each.order_sensitive:,}")
    return table


def _show_exposures(console: Console, exposures: Sequence[Exposure]) -> None:
    title = _plain("Who was served whose pages", "bold")
    if len(exposures) > EXPOSURES_SHOWN:
        more = f"  the worst {EXPOSURES_SHOWN} of {len(exposures):,}: --format json lists them all"
        title = Text.assemble(title, _plain(more, "dim"))
    table = Table.grid(padding=(0, 2))
    for each in exposures[:EXPOSURES_SHOWN]:
        style = "red" if each.basis == "observed" else "yellow"
        table.add_row(_plain(each.basis, style), _plain(words.exposure(each)))
    console.line()
    _show(console, title)
    _show(console, table, 2)


def _show_main_causes(console: Console, result: ScanResult) -> None:
    findings = result.findings
    shown = sum(_show_cause(console, result, each) for each in main_causes(findings, CAUSES_SHOWN))
    if shown < len(findings):
        console.line()
        more = counted(len(findings) - shown, "more finding")
        _show(console, _plain(f"{more}: --format json lists them all."))
    if findings:
        _show(console, _plain(f"For what to do, see `{words.explain_command(findings)}`.", "dim"))


def _show_cause(console: Console, result: ScanResult, alike: Sequence[Finding]) -> int:
    """Returns how many of the findings it showed."""
    first = alike[0]
    _show_heading(console, first, ", ".join(words.cause_facts(result, alike)))
    if len(alike) == 1 or not first.pattern:
        _show(console, _plain(first.message), 2)
        if first.locations:
            _show(console, _plain(places(first), "dim"), 2)
        return len(alike)
    _show(console, _plain(first.pattern), 2)
    for finding in alike[:EXAMPLES_SHOWN]:
        _show(console, _plain(listing(finding.namespaces)), 4)
    return min(len(alike), EXAMPLES_SHOWN)


# A key function or a server


def _show_check(console: Console, result: CheckResult) -> None:
    if same := words.same_keys(result):
        _show(console, _plain(same))
    if any(outcomes(result).values()):
        console.line()
        for line in _probe_table(result):
            line.rstrip()
            _show_unwrapped(console, line)
        _show_legend(console, result)
    for finding in result.findings:
        _show_finding(console, finding)
    _show_list(console, "Waived", words.waived_findings(result))
    _show_list(console, "Not tested", result.untested)
    _show_remarks(console, "Doubt", result.doubts, "yellow")
    _show_remarks(console, "Note", notes(result))
    if result.findings:
        console.line()


def _probe_table(result: CheckResult) -> Iterator[Text]:
    """Laid out by hand, because rich would cut marks and names short in a narrow terminal."""
    rows = outcomes(result)
    widths = {
        column: max(len(column), *(len(MARKS[row.get(column)]) for row in rows.values()))
        for column in words.columns(result)
    }
    room = PROBE_TABLE_WIDTH - len(_GAP) - sum(len(_GAP) + width for width in widths.values())
    names = {field: printable(field) for field in rows}
    margin = max((cell_len(n) for n in names.values() if cell_len(n) <= room), default=0)

    def line(name: str, cells: Iterator[tuple[str, str]]) -> Text:
        padded = zip(cells, widths.values(), strict=True)
        marks = ((_GAP + mark.ljust(width), style) for (mark, style), width in padded)
        return Text.assemble(_GAP + name + " " * (margin - cell_len(name)), *marks)

    yield line("", ((column, "bold") for column in widths))
    for field, name in names.items():
        if cell_len(name) > room:  # it gets a line of its own
            yield Text(_GAP + name)
            name = ""
        cells = map(rows[field].get, widths)
        yield line(name, ((MARKS[outcome], _OUTCOME_STYLES[outcome]) for outcome in cells))


def _show_legend(console: Console, result: CheckResult) -> None:
    if marks := [f"{mark} {meaning}" for mark, meaning in words.mark_legend(result).items()]:
        _show(console, _plain(f"({', '.join(marks)})", "dim"), 2)
    failed = Table.grid(padding=(0, 2))
    for column, meaning in result.requirements.items():
        if any(row.get(column) in ("fail", "waived") for row in result.table.values()):
            failed.add_row(_plain(column, "bold"), _plain(meaning))
    if failed.rows:
        console.line()
        _show(console, _plain("The failed columns require that:"), 2)
        _show(console, failed, 4)


def _show_finding(console: Console, finding: Finding) -> None:
    facts = [", ".join(finding.fields), finding.impact]
    _show_heading(console, finding, ": ".join(filter(None, facts)))
    _show(console, _plain(finding.message), 2)
    for value in finding.values:
        _show_unwrapped(console, _plain(f"    {value}"))
    if finding.commands:
        _show(console, _plain(TO_REPRODUCE), 2)
        for command in finding.commands:
            _show_unwrapped(console, _plain(f"    {command}"))
    elif finding.locations:
        _show(console, _plain(listing(map(str, finding.locations)), "dim"), 2)
    if finding.example:
        _show(console, _plain(comparison(finding.example)), 2)
        for request in pair(finding.example):
            _show_unwrapped(console, _plain(f"    {request}"))


def _show_list(console: Console, title: str, items: Sequence[str]) -> None:
    if items:
        bullets = Table.grid(padding=(0, 1))
        for item in items:
            bullets.add_row("-", _plain(item))
        console.line()
        _show(console, _plain(f"{title}:", "bold"))
        _show(console, bullets, 2)


# Both


def _show_heading(console: Console, finding: Finding, facts: str) -> None:
    rule = _plain(f"{finding.severity} {finding.rule}", _SEVERITY_STYLES[finding.severity])
    console.line()
    _show(console, Text.assemble(rule, _plain(f"  {facts}")))


def _show_remarks(console: Console, title: str, lines: Iterable[str], colour: str = "") -> None:
    table = Table.grid(padding=(0, 1))
    for line in lines:
        table.add_row(_plain(f"{title}:", f"bold {colour}"), _plain(line))
    if table.rows:
        console.line()
        _show(console, table)


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def _show(console: Console, renderable: RenderableType, indent: int = 0) -> None:
    """Prints without the trailing spaces that rich pads lines with."""
    padded = Padding(renderable, (0, 0, 0, indent), expand=False)
    for segments in console.render_lines(padded, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        _show_unwrapped(console, line)


def _show_unwrapped(console: Console, line: Text) -> None:
    """Neither wraps nor cuts the line, so that it can be copied."""
    console.print(line, soft_wrap=True)
