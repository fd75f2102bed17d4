"""`kvaudit rollback` and `kvaudit purge`, and what Ctrl-C prints in a command that writes."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

Cache = Annotated[
    Path, typer.Argument(metavar="TARGET", help="A cache that was changed with --in-place.")
]


@contextmanager
def advice_on_interrupt(target: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        from kvaudit.migration.journal import runs_of
        from kvaudit.report.terminal import printable

        advice = f"{target} is not half-migrated. To go on, repeat the command."
        if os.path.isdir(target) and any(run.phase.is_midway for run in runs_of(target)):
            advice = (
                f"{target} is half-migrated, and nothing is lost. To go on, repeat the command. "
                f"To undo the run: kvaudit rollback {shlex.quote(str(target))}"
            )
        print("kvaudit: interrupted.", printable(advice), file=sys.stderr)
        raise typer.Exit(128 + signal.SIGINT) from None


def rollback_command(target: Cache) -> None:
    """Undo the latest in-place run, finished or interrupted."""
    from kvaudit.api import rollback
    from kvaudit.report.terminal import counted, printable

    with advice_on_interrupt(target):
        result = rollback(target)
    state = "as it was before the run" + (", but for what follows" if result.notes else "")
    done = (
        f"Restored {counted(result.restored, 'file')}"
        if result.restored
        else "No file had to be restored"
    )
    lines = [f"{done}. {target} is {state}.", *result.notes]
    if result.earlier_runs:
        lines.append(f"Earlier runs, which take one more rollback each: {result.earlier_runs}.")
    print(*map(printable, lines), sep="\n")
    effect = (
        "this brings back what the run invalidated, poisoned pages included. They can be served "
        "again."
        if result.restored
        else "whatever the run was to invalidate can still be served, poisoned pages included."
    )
    print("kvaudit: warning:", effect, file=sys.stderr)


def purge_command(target: Cache) -> None:
    """Delete what in-place runs have quarantined. This is the point of no return."""
    from kvaudit.api import purge
    from kvaudit.report.terminal import counted, printable

    with advice_on_interrupt(target):
        result = purge(target)
    if not result.runs:
        print(printable(f"{target} has no quarantine."))
        return
    files = f"{counted(result.files, 'quarantined file')} ({result.bytes / 2**20:,.1f} MiB)"
    if result.linked:
        print(
            f"Removed {files}, but the pages of {result.linked:,} of them are still on disk: hard "
            "links in another folder keep them, such as one written by --out or `cp -l`. "
            "Invalidate and purge that folder too, or delete it."
        )
    else:
        print(f"Erased {files}." if result.files else "The quarantine held no file to erase.")
    print("This was the point of no return: no rollback is possible now.")
