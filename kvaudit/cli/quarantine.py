"""`kvaudit rollback` and `kvaudit purge`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

Cache = Annotated[
    Path, typer.Argument(metavar="TARGET", help="A cache that was changed with --in-place.")
]


def rollback_command(target: Cache) -> None:
    """Undo the latest in-place run, finished or interrupted."""
    from kvaudit.api import rollback
    from kvaudit.report.terminal import counted, printable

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

    result = purge(target)
    if not result.runs:
        print(printable(f"{target} has no quarantine."))
        return
    print(
        f"Erased {counted(result.files, 'quarantined file')} ({result.bytes / 2**20:,.1f} MiB).",
        "This was the point of no return: no rollback is possible now.",
    )
