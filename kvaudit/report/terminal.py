"""What the text reports share. Names come from users' files, so they are never read as markup."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from kvaudit.core.findings import Finding
    from kvaudit.report.words import Headline, Step

SEVERITY_STYLES = {"high": "bold red", "medium": "yellow", "low": "dim"}
VERDICT_STYLES = {"clean": "bold green", "findings": "bold red", "inconclusive": "bold yellow"}


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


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


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
