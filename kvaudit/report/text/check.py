"""The text report on a key function: the verdict, what was probed, and a pair for each fault."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvaudit.audit.labels import listing
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Finding
from kvaudit.core.gate import PROPERTIES, CheckResult, Outcome
from kvaudit.core.scope import Scope
from kvaudit.report.run import comparison, notes, pair
from kvaudit.report.terminal import (
    VERDICT_STYLES,
    counted,
    plain,
    printable,
    show,
    show_heading,
    show_remarks,
    show_whole,
)
from kvaudit.schemes import get_scheme

TABLE_WIDTH = 80
GAP = "  "
MARKS: dict[Outcome | None, tuple[str, str]] = {
    "pass": ("ok", "green"),
    "fail": ("FAIL", "bold red"),
    "waived": ("waived", "yellow"),
    "untested": ("?", "yellow"),
    None: ("-", "dim"),
}
MARKS_EXPLAINED: dict[Outcome | None, str] = {"untested": "not tested", None: "does not apply"}


def render_check(result: CheckResult, console: Console) -> None:
    verdict = plain(result.verdict.upper(), VERDICT_STYLES[result.verdict])
    show(console, Text.assemble(verdict, plain(f"  {_summary(result)}")))
    where = f"{result.subject} ({result.source})" if result.source else result.subject
    asked = counted(result.requests, "request")
    show(console, plain(f"{where}, blocks of {result.block_size}, {asked}", "dim"))
    if result.equals is not None:
        same = listing(result.equals, most=len(result.equals)) if result.equals else None
        show(console, plain(f"Its keys are those of {same or 'no built-in scheme'}."))
    if any(result.table.values()):
        console.line()
        for line in _table(result):
            line.rstrip()
            show_whole(console, line)
        _show_legend(result, console)
    for finding in result.findings:
        _show_finding(finding, console)
    _show_list("Waived", [_briefly(finding) for finding in result.waived], console)
    _show_list("Not tested", result.untested, console)
    show_remarks(console, "Doubt", result.doubts, "yellow")
    show_remarks(console, "Note", notes(result))
    _show_next_steps(result, console)


def _summary(result: CheckResult) -> str:
    if result.findings:
        summary = f"{counted(len(result.findings), 'fault')} in these keys"
    elif result.doubts:
        summary = "the probes do not show that these keys are sound"
    else:
        summary = f"the probes found no {'new ' if result.waived else ''}fault in these keys"
    counts = {"waived finding": len(result.waived), "stale waiver": len(result.stale_waivers)}
    return ", ".join([summary, *(counted(n, noun) for noun, n in counts.items() if n)])


def _table(result: CheckResult) -> Iterator[Text]:
    """Laid out here, since Rich would cut marks and names short to fit a narrow terminal."""
    rows = result.table
    widths = {
        column: max(len(column), *(len(MARKS[row.get(column)][0]) for row in rows.values()))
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
        yield line(name, (MARKS[rows[field].get(column)] for column in widths))


def _show_legend(result: CheckResult, console: Console) -> None:
    rows = result.table.values()
    seen = {column: {row.get(column) for row in rows} for column in PROPERTIES}
    marks = {outcome for outcomes in seen.values() if outcomes != {None} for outcome in outcomes}
    explained = [f"{MARKS[m][0]} {meaning}" for m, meaning in MARKS_EXPLAINED.items() if m in marks]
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


def _briefly(finding: Finding) -> str:
    fields = f" ({', '.join(finding.fields)})" if finding.fields else ""
    return f"{finding.rule}{fields}: {finding.message}"


def _show_next_steps(result: CheckResult, console: Console) -> None:
    if not result.findings:
        return
    console.line()
    _show_hash_command(result, console)
    rules = {finding.rule for finding in result.findings}
    show(console, plain("For the risk and the remedy:"))
    rule = rules.pop() if len(rules) == 1 else "RULE"
    show_whole(console, plain(f"  kvaudit explain {rule}", "bold"))


def _show_hash_command(result: CheckResult, console: Console) -> None:
    """Only where `kvaudit hash` would print this subject's keys for the pairs."""
    examples = [finding.example for finding in result.findings if finding.example]
    name = result.subject if result.equals is None else next(iter(result.equals), "")
    try:
        scheme = get_scheme(name)
        suffixes = [scheme.suffix(Scope.of(r)) for example in examples for r in example.requests]
    except (InputError, ValueError):
        return
    if examples and not scheme.unstable:
        sizes = {example.block_size for example in examples}
        size = str(sizes.pop()) if len(sizes) == 1 else "N"
        command = ["kvaudit", "hash", name, "--requests", "-", "--block-size", size]
        whole = " (the suffix is part of each)" if any(suffixes) else ""
        show(console, plain(f"To see a pair's keys{whole}, paste its two lines into:"))
        show_whole(console, plain(f"  {shlex.join(command)}", "bold"))
