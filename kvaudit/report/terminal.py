"""What the text reports share. Names come from users' files, so they are never read as markup."""

from __future__ import annotations

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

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
        console.print(line, soft_wrap=True)


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
