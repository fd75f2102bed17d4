"""`kvaudit scan` and `kvaudit verify`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvaudit.cli.options import (
    AuditFlags,
    FailOn,
    ModelFlags,
    ReportFlags,
    TargetArgument,
    Threshold,
    ToScheme,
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
    from kvaudit.cli.reporting import emit

    result = operation(target, to_scheme=to_scheme, **audit.keywords(report))
    repeated = [*audit.repeated(), *model_words, *(["--to", to_scheme] if to_scheme else [])]
    emit(result, report, evidence=repeated, private=audit.reveal, fail_on=fail_on.value)
    raise typer.Exit(result.exit_code(fail_on.value))
