"""The text report on a cache: the verdict, its causes and the next step, on one screen."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from kvaudit.core.results import ScanResult
from kvaudit.report.terminal import (
    plain,
    show,
    show_headline,
    show_remarks,
    show_step,
)
from kvaudit.report.text.digest import show_findings
from kvaudit.report.words import scan as words

STATUS_STYLES = {"sound": "green", "unknown": "yellow"}


def render_scan(result: ScanResult, console: Console, evidence: Sequence[str] | None) -> None:
    show_headline(console, words.headline(result))
    show(console, plain(", ".join(words.subject(result)), "dim"))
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
    for step in words.steps(result, evidence):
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
