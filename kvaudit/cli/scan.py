"""`kvaudit scan`."""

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
    from kvaudit.cli.reporting import check_report, emit

    check_report(report, [target, *audit.inputs])
    result = scan(target, to_scheme=to_scheme, **audit.keywords())
    emit(result, report, evidence=audit.repeated(), private=audit.reveal, fail_on=fail_on.value)
    raise typer.Exit(result.exit_code(fail_on.value))
