"""The commands on a cache: scan, verify, migrate, invalidate, rollback and purge."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from kvaudit.cli.options import (
    FailOn,
    Format,
    ReportFile,
    ReportFormat,
    Threshold,
    keywords,
    path_or_url,
    with_options,
    words_to_repeat,
)
from kvaudit.cli.output import check_outputs, emit
from kvaudit.core.urls import is_url
from kvaudit.pipeline.options import (
    JOURNAL_HELP,
    RATE_HELP,
    InvalidateOptions,
    MigrateOptions,
    PathLike,
    ScanOptions,
    VerifyOptions,
    paths,
)

ChangedCache = Annotated[
    str,
    typer.Argument(
        metavar="TARGET", help="A cache that was changed with --in-place.", callback=path_or_url
    ),
]
JournalFolder = Annotated[Path | None, typer.Option(metavar="DIR", help=JOURNAL_HELP)]
Rate = Annotated[float | None, typer.Option(metavar="N", help=RATE_HELP)]


@with_options(
    ScanOptions,
    argument="A snapshot, an engine's store folder or URL, a listing of one, or an event file. "
    "Without it, the requests are audited alone.",
)
def scan_command(
    options: ScanOptions,
    format: ReportFormat = Format.text,
    output: ReportFile = None,
    fail_on: FailOn = Threshold.medium,
) -> None:
    """Find the entries that two tenants or adapters share, and the entries built on them."""
    from kvaudit.api import scan

    result = scan(**_keywords(options, format, output))
    emit(result, format, output, fail_on.value, words_to_repeat(options), private=options.reveal)
    raise typer.Exit(result.exit_code(fail_on.value))


@with_options(VerifyOptions, argument="A snapshot or an engine's store folder or URL.")
def verify_command(
    options: VerifyOptions,
    format: ReportFormat = Format.text,
    output: ReportFile = None,
    fail_on: FailOn = Threshold.medium,
) -> None:
    """Scan, and check every page against its digest, header or size, or against a model."""
    from kvaudit.api import verify

    result = verify(**_keywords(options, format, output))
    emit(result, format, output, fail_on.value, words_to_repeat(options), private=options.reveal)
    raise typer.Exit(result.exit_code(fail_on.value))


@with_options(MigrateOptions)
def migrate_command(
    options: MigrateOptions, format: ReportFormat = Format.text, output: ReportFile = None
) -> None:
    """Give the sound entries the keys of a new release, and leave the other entries behind."""
    from kvaudit.api import migrate

    with _advice_on_interrupt(options.target):
        result = migrate(**_keywords(options, format, output))
    emit(result, format, output, repeated=words_to_repeat(options), private=options.reveal)
    raise typer.Exit(3 if result.obstacles else 0)


@with_options(InvalidateOptions)
def invalidate_command(
    options: InvalidateOptions, format: ReportFormat = Format.text, output: ReportFile = None
) -> None:
    """Remove the entries of an adapter, a tenant or some prompts, and the entries built on them."""
    from kvaudit.api import invalidate

    with _advice_on_interrupt(options.target):
        result = invalidate(**_keywords(options, format, output))
    emit(result, format, output, private=options.reveal)
    raise typer.Exit(3 if result.doubts else 0)


def rollback_command(
    target: ChangedCache, journal: JournalFolder = None, rate: Rate = None
) -> None:
    """Undo the latest in-place run, finished or interrupted."""
    from kvaudit.api import rollback
    from kvaudit.report.common import counted, printable

    with _advice_on_interrupt(target):
        result = rollback(target, journal=journal, rate=rate)
    state = "as it was before the run" + (", except as noted below" if result.notes else "")
    done = (
        f"Restored {counted(result.restored, _noun(target))}"
        if result.restored
        else f"No {_noun(target)} had to be restored"
    )
    lines = [f"{done}. {target} is {state}.", *result.notes]
    if result.earlier_runs:
        earlier = counted(result.earlier_runs, "earlier run")
        lines.append(f"{earlier} can still be undone. Each rollback undoes one run, newest first.")
    print(*map(printable, lines), sep="\n")
    effect = (
        "this restores the entries that the run invalidated, poisoned pages included. The engine "
        "can serve them again."
        if result.restored
        else "the run removed nothing, so the engine can still serve every entry, poisoned pages "
        "included."
    )
    if result.restored or not (result.notes and is_url(target)):  # else it was all evicted
        print("kvaudit: warning:", effect, file=sys.stderr)


def purge_command(
    target: ChangedCache,
    receipt: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a JSON record of what was deleted.")
    ] = None,
    journal: JournalFolder = None,
    rate: Rate = None,
) -> None:
    """Delete the files that in-place runs have quarantined. No rollback is possible afterwards."""
    from kvaudit.api import purge
    from kvaudit.report.common import counted, printable

    with _advice_on_interrupt(target):
        result = purge(target, receipt=receipt, journal=journal, rate=rate)
    if not result.runs:
        print(printable(f"{target} has no quarantine."))
        return
    files = (
        f"{counted(result.files, f'quarantined {_noun(target)}')} ({result.bytes / 2**20:,.1f} MiB)"
    )
    if result.linked:
        print(
            f"Removed {files}, but the pages of {result.linked:,} of them are still on disk: "
            "another folder has hard links to them, such as one written by --out or `cp -l`, "
            "or they were symbolic links into another folder. "
            "Invalidate and purge that folder too, or delete it."
        )
    elif result.versioned:
        print(
            f"Deleted {files}, but the bucket keeps versions. Expire its noncurrent versions too."
        )
    else:
        none = f"The quarantine held no {_noun(target)} to erase."
        print(f"Erased {files}." if result.files else none)
    print("No rollback is possible now.")


def _noun(target: str) -> str:
    return "object" if is_url(target) else "file"


def _keywords(options: ScanOptions, format: Format, output: Path | None) -> dict[str, Any]:
    """The arguments for the command's function in `kvaudit.api`, once its outputs are checked."""
    given = keywords(options)
    files = {"--entries": options.entries, "--receipt": given.get("receipt")}
    folders = {"--out": given.get("out")}
    check_outputs(output, options.inputs, files, folders, *paths(options.target))
    return given | {"pictures": format is Format.html}


@contextmanager
def _advice_on_interrupt(target: PathLike) -> Iterator[None]:
    """On Ctrl-C, says what state the cache is in and how to go on."""
    try:
        yield
    except KeyboardInterrupt:
        from kvaudit.migration.journal import runs_of
        from kvaudit.report.common import printable

        advice = f"{target} is not half-migrated. To continue, run the same command again."
        if is_url(target):
            advice = (
                f"{target} may be half-changed, but no data was lost. To continue, run the same "
                "command again. `kvaudit rollback` undoes a run that has begun to change it."
            )
        elif os.path.isdir(target) and any(run.phase.is_midway for run in runs_of(Path(target))):
            advice = (
                f"{target} is half-migrated, but no data was lost. To continue, run the same "
                f"command again. To undo the run: kvaudit rollback {shlex.quote(str(target))}"
            )
        print("kvaudit: interrupted.", printable(advice), file=sys.stderr)
        raise typer.Exit(128 + signal.SIGINT) from None
