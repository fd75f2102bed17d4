"""The commands on a cache: scan, verify, migrate, invalidate, rollback and purge."""

import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvaudit.cli.options import (
    AuditFlags,
    FailOn,
    ModelFlags,
    ReportFlags,
    ResultFlags,
    TargetArgument,
    Threshold,
    ToScheme,
    assignments,
    option,
    with_groups,
)

if TYPE_CHECKING:
    from kvaudit.core.results import ScanResult


@with_groups
def scan_command(
    target: TargetArgument,
    audit: AuditFlags,
    report: ReportFlags,
    to_scheme: ToScheme = None,
    fail_on: FailOn = Threshold.medium,
) -> None:
    """Find entries that two tenants or adapters share, and all that was built on them."""
    from kvaudit.api import scan

    _audit(scan, target, audit, report, to_scheme, fail_on)


@with_groups
def verify_command(
    target: Annotated[
        Path, typer.Argument(metavar="TARGET", help="A snapshot or an engine's store folder.")
    ],
    audit: AuditFlags,
    model: ModelFlags,
    report: ReportFlags,
    sample: Annotated[
        int | None,
        option("Model", "--sample", metavar="N", help="Compare only N entries, drawn at random."),
    ] = None,
    to_scheme: ToScheme = None,
    fail_on: FailOn = Threshold.medium,
) -> None:
    """Scan, and read every page against its digest, header or size, or against a model."""
    from kvaudit.api import verify

    operation = partial(verify, sample=sample, **model.keywords())
    _audit(operation, target, audit, report, to_scheme, fail_on, model.repeated())


def _audit(
    operation: Callable[..., "ScanResult"],
    target: Path,
    audit: AuditFlags,
    report: ReportFlags,
    to_scheme: str | None,
    fail_on: Threshold,
    model_words: Sequence[str] = (),
) -> None:
    from kvaudit.cli.output import emit

    result = operation(target, to_scheme=to_scheme, **audit.keywords(report))
    repeated = [*audit.repeated(), *model_words, *(["--to", to_scheme] if to_scheme else [])]
    emit(result, report, evidence=repeated, private=audit.reveal, fail_on=fail_on.value)
    raise typer.Exit(result.exit_code(fail_on.value))


@with_groups
def migrate_command(
    target: TargetArgument,
    audit: AuditFlags,
    where: ResultFlags,
    model: ModelFlags,
    report: ReportFlags,
    to_scheme: Annotated[
        str, option("Schemes", "--to", metavar="SCHEME", help="The new release, such as vllm@0.31.")
    ],
    like: Annotated[
        Path | None,
        option(
            "Result",
            "--like",
            metavar="CONFIG_JSON",
            help="Name the folder as in a store that the new vLLM has begun.",
        ),
    ] = None,
    new_adapter_path: Annotated[
        list[str] | None,
        option(
            "Result",
            "--new-adapter-path",
            metavar="NAME=PATH",
            help="Where the new release loads an adapter from, if that has changed. Repeatable.",
        ),
    ] = None,
    same_layout: Annotated[
        bool,
        option("Result", "--same-layout", help="The new SGLang is set to the old page layout."),
    ] = False,
    trust_log: Annotated[
        bool,
        option(
            "Evidence",
            "--trust-log",
            help="The evidence holds every request since the cache was empty.",
        ),
    ] = False,
) -> None:
    """Carry the sound entries to their keys under a new scheme, and leave the rest behind."""
    from kvaudit.api import migrate
    from kvaudit.cli.output import emit

    with advice_on_interrupt(target):
        result = migrate(
            target,
            to_scheme=to_scheme,
            trust_log=trust_log,
            like=like,
            same_layout=same_layout,
            new_adapter_paths=assignments("--new-adapter-path", "NAME=PATH", new_adapter_path),
            **where.keywords(),
            **model.keywords(),
            **audit.keywords(report),
        )
    repeated = [*audit.repeated(), "--to", to_scheme, *(["--like", str(like)] if like else [])]
    repeated += ["--same-layout"] if same_layout else []
    repeated += [word for each in new_adapter_path or () for word in ("--new-adapter-path", each)]
    repeated += model.repeated()
    emit(result, report, evidence=repeated, private=audit.reveal)
    raise typer.Exit(3 if result.obstacles else 0)


_PANEL = "What to remove"


@with_groups
def invalidate_command(
    target: TargetArgument,
    audit: AuditFlags,
    where: ResultFlags,
    report: ReportFlags,
    adapter: Annotated[
        list[str] | None,
        option(_PANEL, "--adapter", metavar="NAME", help="By name, path or id. Repeatable."),
    ] = None,
    salt_file: Annotated[
        list[Path] | None,
        option(_PANEL, "--salt-file", metavar="FILE", help="Tenants, one salt a line. Repeatable."),
    ] = None,
    prompts: Annotated[
        list[Path] | None,
        option(_PANEL, "--prompts", metavar="FILE", help="Requests, as in a log. Repeatable."),
    ] = None,
    unknown: Annotated[
        bool, option(_PANEL, "--unknown", help="Entries that no evidence attributes.")
    ] = False,
    to_scheme: ToScheme = None,
) -> None:
    """Remove an adapter's, a tenant's or some prompts' entries, and all that rests on them."""
    from kvaudit.api import invalidate
    from kvaudit.cli.output import emit

    with advice_on_interrupt(target):
        result = invalidate(
            target,
            adapters=adapter or (),
            salt_files=salt_file or (),
            prompts=prompts or (),
            unknown=unknown,
            to_scheme=to_scheme,
            **where.keywords(),
            **audit.keywords(report),
        )
    emit(result, report, private=audit.reveal)
    raise typer.Exit(3 if result.doubts else 0)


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
