"""`kvaudit scan` and `kvaudit verify`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from kvaudit.cli.options import (
    AuditFlags,
    FailOn,
    ReportFlags,
    TargetArgument,
    Threshold,
    ToScheme,
    with_groups,
)

if TYPE_CHECKING:
    from kvaudit.core.result import ScanResult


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
    target: TargetArgument,
    audit: AuditFlags,
    report: ReportFlags,
    to_scheme: ToScheme = None,
    fail_on: FailOn = Threshold.medium,
) -> None:
    """Scan, and read every page against its digest, header or expected size."""
    from kvaudit.api import verify

    _audit(verify, target, audit, report, to_scheme, fail_on)


def _audit(
    operation: Callable[..., "ScanResult"],
    target: Path,
    audit: AuditFlags,
    report: ReportFlags,
    to_scheme: str | None,
    fail_on: Threshold,
) -> None:
    from kvaudit.cli.reporting import check_report, emit

    check_report(report, [target, *audit.inputs])
    result = operation(target, to_scheme=to_scheme, **audit.keywords())
    repeated = [*audit.repeated(), *(["--to", to_scheme] if to_scheme else [])]
    emit(result, report, evidence=repeated, private=audit.reveal, fail_on=fail_on.value)
    raise typer.Exit(result.exit_code(fail_on.value))
