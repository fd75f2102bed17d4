"""`kvaudit demo`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from kvaudit.core.errors import InputError, OperationFailed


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
