"""The commands that teach, and need no input: schemes, explain and demo."""

from difflib import get_close_matches
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from kvaudit.core.errors import InputError, OperationFailed


class ListFormat(str, Enum):
    TEXT = "text"
    JSON = "json"


def schemes_command(
    engine: Annotated[
        str | None, typer.Argument(metavar="ENGINE", help="List this engine's schemes only.")
    ] = None,
    output_format: Annotated[
        ListFormat, typer.Option("--format", help="How to print the list.")
    ] = ListFormat.TEXT,
) -> None:
    """List the key schemes: their releases, their options, and what is unconfirmed."""
    from kvaudit.engines.catalog import ENGINES, get_engine
    from kvaudit.report.schemes import as_json, as_text

    engines = [get_engine(name) for name in (ENGINES if engine is None else [engine])]
    print(as_json(engines) if output_format is ListFormat.JSON else as_text(engines))


def explain_command(
    rule: Annotated[
        str | None,
        typer.Argument(
            metavar="RULE", help="A rule, such as weak-key. Leave it out to list them all."
        ),
    ] = None,
) -> None:
    """Say what a rule means, what is at risk, and how to fix it."""
    from kvaudit.report.rules import GUIDES, as_text, index

    if rule is not None and rule not in GUIDES:
        raise InputError(f"there is no rule {rule!r}. {_suggestion(rule, list(GUIDES))}")
    print(index() if rule is None else as_text(rule))


def _suggestion(word: str, names: list[str]) -> str:
    word = word.lower()
    close = get_close_matches(word, names, n=1, cutoff=0.8)
    close = close or [n for n in names if get_close_matches(word, n.split("-"), cutoff=0.8)]
    close = close or get_close_matches(word, names, n=1)
    return f"Did you mean {' or '.join(close)}?" if close else "`kvaudit explain` lists them."


def demo_command(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="DIR",
            help="A new or empty folder to keep the snapshots in. Default: a temporary one.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Watch a cache give wrong answers, then scan, migrate and restore it."""
    from rich.console import Console

    from kvaudit.demo.story import Story

    console = Console(highlight=False)
    if folder is not None:
        _make_empty(folder)
        Story(folder, console).tell()
        return
    with TemporaryDirectory(prefix="kvaudit-demo-") as temporary:
        Story(Path(temporary), console).tell()
    console.print("\nThose files were temporary. To keep them: kvaudit demo DIR", style="dim")


def _make_empty(folder: Path) -> None:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder}: not an empty folder; name a new or an empty one")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OperationFailed(f"{folder}: {error.strerror}") from None
