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
        from kvaudit.migration.runs import runs_of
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
    lines = [f"Restored {counted(result.restored, 'file')}. {target} is {state}.", *result.notes]
    if result.earlier_runs:
        lines.append(f"Earlier runs, which take one more rollback each: {result.earlier_runs}.")
    print(*map(printable, lines), sep="\n")
    print(
        "kvaudit: warning: this brings back what the run invalidated, poisoned pages included. "
        "They can be served again.",
        file=sys.stderr,
    )


def purge_command(target: Cache) -> None:
    """Delete what in-place runs have quarantined. This is the point of no return."""
    from kvaudit.api import purge
    from kvaudit.report.terminal import counted, printable

    with advice_on_interrupt(target):
        result = purge(target)
    if not result.runs:
        print(printable(f"{target} has no quarantine."))
        return
    print(
        f"Erased {counted(result.files, 'quarantined file')} ({result.bytes / 2**20:,.1f} MiB).",
        "This was the point of no return: no rollback is possible now.",
    )
